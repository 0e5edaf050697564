"""Source for small databases with planted markers."""

import textwrap

PRELUDE = """
import ctypes, os, subprocess, sys, time
import torch
from gradaudit import DecorateInfo, OpInfo, SampleInput

def small(make):
    yield SampleInput(make(3))

def large(make):
    yield SampleInput(make(2000))

def plodding(x):
    time.sleep(0.005)  # full mode calls it 4,000 times
    return x.sin()

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g)
"""


def database(body):
    return (PRELUDE + textwrap.dedent(body)).encode()


def verdicts(results):
    return {marker["subject"]: marker["verdict"] for marker in results["markers"]}


def outcomes(results, engine="torch"):
    """The outcome that all of an op's measured cases share. Workers end in any order, so none of them is the last."""
    found = {}
    for case in results["cases"]:
        if case["outcome"] != "not_run" and case["engine"] == engine:
            found.setdefault(case["op"], set()).add(case["outcome"])
    return {op: " and ".join(sorted(ways)) for op, ways in found.items()}
