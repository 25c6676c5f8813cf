"""Loops in which the pool calls a policy: `rollout` and `evaluate`."""
