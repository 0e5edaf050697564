"""The numeric side: a function at a point, and its finite differences. Knows nothing of autograd."""
