# houses-gru, with a head that draws the next 8 poses by flow matching.
base: houses-gru
policy:
  action_head: {class_path: onav.policies.FlowHead, horizon: 8, spacing: 1}
