"""Tensors among nested arguments: finding them, copying them, and calling a function with others in their place."""
