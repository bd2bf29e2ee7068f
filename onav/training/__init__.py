"""Training on Lightning DDP: placement, the step, checkpoints, preemption and logs."""
