"""From a dataset to aligned micro-batches: the plan, the collator and the loader."""
