base: small.yaml
protocol: protocol-long.yaml
policy: {inputs: [rgb, depth, goal, previous_action, trail]}
augmentation: {mirror: true}
checkpoints: {snapshot_every_steps: 1}
