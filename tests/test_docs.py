"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
import typer

from gradaudit.check.intercept import intercept
from gradaudit.cli import app
from gradaudit.ops.checking import check_op
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("reports/**/README.md"))]


def blocks(*languages):
    for page in PAGES:
        for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
            if language in languages:
                yield page, code


@pytest.mark.parametrize("code", [pytest.param(code, id=page.name) for page, code in blocks("python")])
def test_python_examples_check_a_gradient_or_declare_ops_that_pass(code):
    namespace = {"__name__": "example"}
    with intercept(ours=False) as counts:
        exec(code, namespace)
        for name, value in namespace.items():
            if name.startswith("test_") and hasattr(value, "hypothesis"):
                value()
        for op in namespace.get("op_db", ()):
            check_op(op, "grad", "cpu", "float64", fast=False)
    assert counts.full > 0


def test_commands_use_options_that_exist():
    commands = typer.main.get_command(app).commands
    lines = [line for _, code in blocks("sh", "yaml") for line in re.findall(r"(?m)(?:^|run: )gradaudit (.*)", code)]
    assert lines
    for name, *words in (shlex.split(line.partition(" -- ")[0], comments=True) for line in lines):
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in {h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", target.read_text())}
