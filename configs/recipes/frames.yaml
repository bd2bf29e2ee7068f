# Render once: compressed frames and no encoder, for `onav encode` or for training a backbone on.
# They have the camera's size unless a width or a height is given, as with --frames.rgb.width 224.
protocol: hm3d-small
encoders: {}
frames:
  rgb: {}
  depth: {}
  semantic: {}
policy: {class_path: onav.policies.GRU}
