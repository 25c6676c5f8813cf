"""Drop-in replacements for other libraries' vector envs."""
