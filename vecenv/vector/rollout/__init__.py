"""Loops in which the pool calls a policy: `rollout`, `collect`, `play` and `evaluate`."""
