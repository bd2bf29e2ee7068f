# A small RIM that is pushed hard on every auxiliary task, for benchmarks/auxiliary.py.
base: rows/rim.yaml
policy: {grid: 2, width: 96}
auxiliary: {view: 2, map: 10, categories: 3}
window: 24
batch_size: 8
schedule: {steps: 500}
