"""Spaces, buffers, infos and pickling."""
