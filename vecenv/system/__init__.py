"""The operating system: processes, memory, cores and ports."""
