# A transformer for furnished homes. It reads depth, its trail, and what the shipped segmenter sees
# of the goal.
base: houses-transformer
encoders:
  rgb: {class_path: onav.encoders.Segmenter, weights: furnished}
transforms: [{class_path: onav.GoalPlanes}]
auxiliary: {segmentation: 0}
batch_size: 32
schedule: {epochs: 12}
step_budget: 16384
reinforce: {rounds: 6, lanes: 4}
