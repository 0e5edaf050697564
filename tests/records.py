"""Small hand-made results, for tests that need no worker."""

from pathlib import Path

from gradaudit.common.records import Environment, Outcome
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.decide import decide
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, MarkerRow, Measurement, Policy, Results
from gradaudit.source.reasons import About
from gradaudit.targets.records import TargetSpec

MACHINES = {"m1": Environment(hardware="Laptop", torch="2.13.0+cpu", threads=1), "m2": Environment(hardware="GPU box")}


def row(name, seconds=0.1, outcome="pass", engine="torch", environment="m1", **fields):
    """`name` is `op/device/dtype`. A number of seconds stands for three such runs."""
    op, device, dtype = name.split("/")
    if not isinstance(seconds, tuple):
        seconds = () if outcome == "not_run" else (seconds,) * (3 if outcome in ("pass", "xfail") else 1)
    fields = {"id": name, "op": op, "check": "gradgrad", "device": device, "dtype": dtype} | fields
    return Measurement(
        **fields, engine=Engine(engine), outcome=Outcome(outcome), seconds=seconds, environment=environment
    )


def marker(rows, line=1, axes=("device", "dtype"), **fields):
    covers = {r.id: tuple(getattr(r, axis) for axis in axes) for r in rows}
    usual = {"file": "db.py", "action": "skip", "subject": "ops", "reason": "too slow", "about": About.TIME}
    return MarkerRow(**usual | fields, line=line, span=(line, 0, line, 9), covers=covers, axes=tuple(axes))


def decisions(markers, rows, **policy):
    policy = Policy(**policy)
    return decide(markers, Evidence(rows, policy.budget), policy)


def results(markers, rows, **fields):
    usual = {
        "kind": "opinfo",
        "target": TargetSpec("db.py:op_db", "."),
        "torch": "2.13.0",
        "root": ".",
        "sources": {"db.py": "abc"},
        "commands": ("gradaudit scan db.py:op_db",),
        "complete": True,
        "environments": dict(MACHINES),
    }
    return Results(**usual | fields, markers=markers, cases=rows)


def conclusion(found):
    evidence = Evidence(found.cases, found.policy.budget)
    return Conclusion(found, evidence, decide(found.markers, evidence, found.policy), Path.cwd())
