"""From demonstrations to shards: replay, auxiliary targets, and the account of both."""
