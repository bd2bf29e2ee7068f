base: tiny-transformer
batch_size: 3
policy: {width: 16, layers: 1, rgb_width: 8, depth_width: 8, frame_channels: [4], feedforward: 16, step_embedding: learned}
