base: small.yaml
protocol: protocol-imagenav.yaml
policy: {join: sum}
