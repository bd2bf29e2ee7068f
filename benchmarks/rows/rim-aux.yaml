base: rim.yaml
auxiliary: {view: 0.1, map: 0.5, categories: 0.5}
schedule: {steps: 540}
