base: frames
protocol: protocol-frames.yaml
packing: {overlong: cut}
