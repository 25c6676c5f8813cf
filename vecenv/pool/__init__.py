"""The trainer's side of the engine. It knows no kind of env."""
