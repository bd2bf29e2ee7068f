"""The stored dataset: WebDataset shards, an index and a manifest. See docs/formats.md."""
