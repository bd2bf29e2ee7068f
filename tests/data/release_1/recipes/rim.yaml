base: tiny-transformer
batch_size: 3
policy: {class_path: onav.policies.RIM, width: 16, layers: 1, rgb_width: 8, depth_width: 8, frame_channels: [4], grid: 2, heads: 2, feedforward: 16}
auxiliary: {view: 0.1, categories: 0.5}
window: 12
