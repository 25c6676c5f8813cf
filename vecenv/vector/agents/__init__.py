"""The pool of envs with several agents."""
