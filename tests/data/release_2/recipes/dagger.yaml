base: small.yaml
schedule: {steps: 2, decay: linear}
dagger: {rounds: 2, expert_probability: 0.5, lanes: 2}
