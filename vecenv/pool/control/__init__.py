"""The pool's control loop: commands go out, handlers record what comes back, and `reconcile` acts on it."""
