# Its demonstrations are shorter, so more steps fit.
base: transformer.yaml
schedule: {steps: 3160}
