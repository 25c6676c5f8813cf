"""The process that hosts envs."""
