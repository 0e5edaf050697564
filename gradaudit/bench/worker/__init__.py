"""The benchmarks' side of a worker. These modules import torch."""
