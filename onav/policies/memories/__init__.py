"""The policies that onav ships. Each is a way to remember earlier steps."""
