# houses-gru under `onav dagger`: 275 steps on the demonstrations, and 275 after each round.
base: houses-gru
batch_size: 24
schedule: {steps: 275}
dagger: {episodes: 480, lanes: 4}
precision: auto
# A whole batch fits, so no step is computed twice.
step_budget: 16384
