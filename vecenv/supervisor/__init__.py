"""The process that starts, watches and ends workers. It knows nothing of RL."""
