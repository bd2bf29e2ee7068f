base: protocol.yaml
max_steps: 5
