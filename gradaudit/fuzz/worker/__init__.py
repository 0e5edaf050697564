"""The fuzzer's side of a worker. These modules import torch."""
