"""Made-up runs, because tests of deciding must not depend on a clock, and a database that needs no worker."""

from gradaudit.bench.records import Bench, Row
from gradaudit.common.records import Environment, Outcome
from gradaudit.targets.database.opinfo_db import OpInfoDatabase

STEADY = (1.00, 1.01, 0.99, 1.02, 0.98, 1.00, 1.01, 0.99, 1.03, 1.00)


class Database(OpInfoDatabase):
    """Without looking for the ops' source."""

    def __init__(self, *ops):
        self.ops = {op.name: op for op in ops}


def row(op="sin", scale=1.0, samples=STEADY, machine=1.0, **fields):
    given = {"point": "n=8", "device": "cpu", "dtype": "float32", "mode": "train", "outcome": Outcome.PASS}
    given |= {"backend": "native", "kernel": "sin", **fields}
    seconds = tuple(scale * sample / 1000 for sample in samples)
    return Row(op=op, seconds=seconds, yardstick=(machine / 10_000,) * len(samples), **given)


def run(*rows, hardware="Some CPU, 8 cores", python="3.12.0", complete=True, **fields):
    machine = Environment(hardware=hardware, system="Linux x86_64", python=python, torch="2.13.0", gradaudit="0.1.0")
    return Bench(
        kind="bench", target="ops", complete=complete, environments={"cpu": machine}, cases=list(rows), **fields
    )
