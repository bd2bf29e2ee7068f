base: gru.yaml
seed: 1
