# A starting point for R2R in VLN-CE, with its inflection weight. It has not been tuned there.
protocol: r2r
encoders:
  rgb: {class_path: onav.encoders.Timm, name: timm/resnet50.a1_in1k, output: tokens, grid: 4}
  depth: {class_path: onav.encoders.SmallFrames, width: 64, height: 64}
  goal_text:
    class_path: onav.encoders.Text
    name: sentence-transformers/all-MiniLM-L6-v2
    output: tokens
policy:
  class_path: onav.policies.GRU
  width: 512
  layers: 2
  inputs: [rgb, depth, goal, previous_action]
inflection_weight: 3.2
schedule: {epochs: 15, warmup_steps: 500}
precision: auto
# VLN-CE's schedule. It counts the demonstrations as the first of its 10 rounds, and trains each
# for 4 epochs: add --schedule.epochs 4.
dagger: {rounds: 9, episodes: 5000, expert: shortest-path, expert_probability: 0.75, decay: 0.75}
