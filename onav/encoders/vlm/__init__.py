"""A pretrained vision-language model: its files, its family, and its vision tower."""
