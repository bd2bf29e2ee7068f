base: trail.yaml
auxiliary: {map: 0.5}
