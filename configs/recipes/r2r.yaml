# A starting point for R2R in VLN-CE, with its inflection weight. It has not been tuned there.
protocol: r2r
encoders:
  rgb: {class_path: onav.encoders.Timm, name: timm/resnet50.a1_in1k, output: tokens, grid: 4}
  depth: {class_path: onav.encoders.SmallFrames, width: 64, height: 64}
  goal_text:
    class_path: onav.encoders.Text
    name: sentence-transformers/all-MiniLM-L6-v2
    output: tokens
    max_tokens: 128
policy:
  class_path: onav.policies.GRU
  width: 512
  layers: 2
  inputs: [rgb, depth, goal, previous_action]
inflection_weight: 3.2
schedule: {epochs: 15, warmup_steps: 500}
precision: auto
