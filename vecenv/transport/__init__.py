"""How commands and rows travel between the trainer and its workers."""
