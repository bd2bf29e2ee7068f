base: protocol.yaml
max_steps: 30
