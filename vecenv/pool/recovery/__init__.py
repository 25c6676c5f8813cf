"""What keeps a run going: restarts, spares, checkpoints and admission."""
