# houses-gru, with a head that predicts the next 8 poses. It trains on the same shards.
base: houses-gru
policy:
  action_head: {class_path: onav.policies.WaypointHead, horizon: 8, spacing: 1}
