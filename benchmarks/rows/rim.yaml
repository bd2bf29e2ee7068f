base: transformer.yaml
policy:
  class_path: onav.policies.RIM
  width: 128
  layers: 1
  heads: 4
  feedforward: 128
  step_embedding: none
  rgb_width: 96
  depth_width: 32
  dropout: 0
# Each step of a recurrence has a fixed cost, so shorter and wider batches train 75% faster.
window: 100
schedule: {steps: 835}
