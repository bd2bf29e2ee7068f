# houses-gru under `onav dagger`, for large houses: 250 steps on the demonstrations, and 250 after
# each round. The policy always acts, as in OVON.
base: houses-gru
schedule: {steps: 250}
dagger: {rounds: 3, episodes: 700, expert_probability: 0, lanes: 4}
precision: auto
# A whole batch fits, so no step is computed twice.
step_budget: 16384
