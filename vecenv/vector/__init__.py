"""The public pools: actions in, tensors out."""
