"""Where workers run: on this machine, in the caller, or on Ray."""
