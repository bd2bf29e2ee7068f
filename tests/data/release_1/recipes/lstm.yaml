base: tiny-transformer
batch_size: 3
policy: {class_path: onav.policies.LSTM, width: 16, layers: 1, rgb_width: 8, depth_width: 8, frame_channels: [4], join: sum, action_head: mlp}
validation: {demonstrations: 1}
