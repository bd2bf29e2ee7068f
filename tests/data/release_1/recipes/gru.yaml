base: tiny-transformer
batch_size: 3
policy: {class_path: onav.policies.GRU, width: 16, layers: 1, rgb_width: 8, depth_width: 8, frame_channels: [4], inputs: [rgb, depth, goal, previous_action, trail]}
augmentation: {mirror: true}
optimizer: {muon: true}
