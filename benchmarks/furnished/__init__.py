"""The furnished benchmark, and the policy that ships with onav."""
