"""The modes that an op is timed in, and the tags of its grids. Needs no torch."""

from typing import Literal, get_args

Tag = Literal["short", "long"]
Mode = Literal["plain", "no_grad", "inference_mode", "train", "backward"]
MODES: tuple[Mode, ...] = get_args(Mode)
