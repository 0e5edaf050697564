"""The scan's side of a worker. `timing` and `alarm` import torch."""
