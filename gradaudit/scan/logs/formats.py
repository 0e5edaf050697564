"""Streams the tests out of a log. Each format gives `Line`s; several may speak of one test."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import msgspec

from gradaudit.common.errors import InputError
from gradaudit.common.records import Outcome
from gradaudit.scan.records import Seconds

_LONGEST_LINE = 1 << 16
_LARGEST_JSON = 1 << 26
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OUTCOMES = {
    **dict.fromkeys(["ok", "PASSED"], Outcome.PASS),
    **dict.fromkeys(["FAIL", "FAILED", "SUBFAILED", "SUBFAIL", "unexpected success"], Outcome.FAIL),
    **dict.fromkeys(["skip", "skipped", "SKIPPED", "SUBSKIPPED", "XPASS"], Outcome.SKIPPED),
    **dict.fromkeys(["expected failure", "XFAIL"], Outcome.XFAIL),
    "ERROR": Outcome.ERROR,
}
_RERUNS = ("RERUN", "RETRY")
_WORD = "|".join(sorted([*_OUTCOMES, *_RERUNS], key=len, reverse=True))
_TIME = r"\d+(?:\.\d+)?"
_NODE = r"(?<![^\s\]])[^\s:\]]+\.py::[^\s\[]+(?:\[.*?\](?=\s|$))?"
_UNIT = r"(?<!\S)\w+ \([\w.]+\)"
_RESULT = rf"(?P<word>{_WORD})\b(?:.*?[(\[](?P<time>{_TIME})s[)\]])?"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<!\S)(?P<time>{_TIME})s +(?P<phase>setup|call|teardown) +(?P<test>{_NODE})",  # pytest --durations
        rf"(?<!\S)(?P<time>{_TIME})s +(?P<test>{_UNIT})",  # unittest --durations
        rf"(?P<test>{_UNIT})(?: [(\[].*[)\]])? \.\.\. *(?:{_RESULT})?",  # unittest -v
        rf"(?<!\S)(?P<word>{_WORD})\b(?:\(.*?\)|\[.*?\])*:?(?: \[(?P<time>{_TIME})s\])?"
        rf" (?P<test>{_NODE}|{_UNIT})",  # xdist, and summaries
        rf"(?P<test>{_NODE})(?: <- \S+)? (?:{_RESULT})?",  # pytest -v
        rf"(?P<test>{_UNIT})(?: [(\[].*[)\]])?(?P<docstring_follows>\s*$)",  # unittest -v
    )
]
# The result of a test that printed something, on a later line and after any timestamp.
_LATE_RESULT = re.compile(
    rf"^[\d\s:.TZ-]*(?:[A-Z][a-z]{{2}} [\d :]+)?\s*(?=(?:{_WORD})(?:\s*$| [(\['\"]| +\[)){_RESULT}"
)
# A docstring may hold any words, so only a result that ends the line counts.
_AFTER_DOCSTRING = re.compile(
    rf""" \.\.\. (?P<word>{_WORD})(?:(?:(?<=skipped)|(?<=skip):) .*?)?(?: \((?P<time>{_TIME})s\))?\s*$"""
)
_NEXT_TEST = re.compile(r"(?<!\S)test\w* \(\w+\.[\w.]+\) \.\.\.")
# How PyTorch's pytest and unittest runners say RERUN.
_TORCH_RERUN = re.compile(r"\('RERUN', \{.*?\}\)|\b\w+ (?:failed|errored) - num_retries_left: \d+")
_JUNIT_OUTCOMES = {"failure": Outcome.FAIL, "error": Outcome.ERROR, "skipped": Outcome.SKIPPED}
_JUNIT_RERUNS = {"rerun", "rerunFailure", "rerunError", "flakyFailure", "flakyError"}
_SHORT_LIST = re.compile(r"slowest \d+ (?:test )?durations")


class Line(NamedTuple):
    test: str  # a pytest node id, or `method (module.Class)`
    outcome: Outcome | None = None
    seconds: float | None = None
    phase: str = ""  # setup, call or teardown; empty for the whole test
    cut_off: bool = False  # from a list of only the slowest phases
    rerun: bool = False  # it says that the test ran more than once
    final: bool = False  # it ends the test, so a later outcome is of another run


def format_of(path: Path) -> Literal["results", "json", "xml", "text"]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(4096).lstrip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if re.match(r'\{\s*"[^"]+ \([\w.]+\)"\s*:', start):
        return "json"
    if path.suffix == ".json" or re.match(r'\{\s*"format"', start):
        return "results"
    return "xml" if path.suffix == ".xml" or start.startswith(("<?xml", "<testsuite")) else "text"


def read(path: Path, of_interest: Callable[[str], bool]) -> Iterator[Line]:
    """Streams a log of any format. `of_interest` is a quick look at a line of text, to save parsing it."""
    kind = format_of(path)
    return _slow_tests(path) if kind == "json" else _junit(path) if kind == "xml" else _text(path, of_interest)


def _slow_tests(path: Path) -> Iterator[Line]:
    if path.stat().st_size > _LARGEST_JSON:
        raise InputError(f"{path} is over 64 MB, the limit for a slow_tests.json.")
    try:
        times = msgspec.json.decode(path.read_text("utf-8-sig", "replace"), type=dict[str, Seconds])
    except msgspec.DecodeError as error:
        raise InputError(f"{path} looks like a slow_tests.json, but is damaged: {error}.") from error
    return (Line(test, None, seconds) for test, seconds in times.items())


def _junit(path: Path) -> Iterator[Line]:
    open_elements = []
    try:
        for event, element in ElementTree.iterparse(path, ("start", "end")):
            if event == "start":
                open_elements.append(element)
                continue
            open_elements.pop()
            if element.tag == "testcase":
                yield _junit_case(element)
                if open_elements:
                    open_elements[-1].clear()  # keeps memory flat
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML: {error}.") from error


def _junit_case(element: ElementTree.Element) -> Line:
    tags = {child.tag for child in element}
    outcome = next((outcome for tag, outcome in _JUNIT_OUTCOMES.items() if tag in tags), Outcome.PASS)
    test = f"{element.get('name', '')} ({element.get('classname', '')})"
    time = element.get("time", "")
    seconds = float(time) if re.fullmatch(rf"{_TIME}(?:[eE]-?\d\d?)?", time) else None
    return Line(test, outcome, seconds, rerun=bool(tags & _JUNIT_RERUNS), final=True)


def _text(path: Path, of_interest: Callable[[str], bool]) -> Iterator[Line]:
    waiting, docstring_follows, cut_off = "", False, False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while text := file.readline(_LONGEST_LINE):
            text = _cleaned(text)
            if docstring_follows and not text.strip():
                continue
            if docstring_follows and " ..." in text and not _NEXT_TEST.search(text):
                found = _AFTER_DOCSTRING.search(text)
            else:
                waiting = "" if docstring_follows else waiting
                if "slowest" in text:
                    cut_off = bool(_SHORT_LIST.search(text))
                named = ".py::" in text or ("test" in text and " (" in text)
                if named and not of_interest(text):
                    named, waiting = False, ""
                found = next(filter(None, (pattern.search(text) for pattern in _PATTERNS)), None) if named else None
                found = found or (_LATE_RESULT.match(text) if waiting else None)
            docstring_follows = found is not None and "docstring_follows" in found.re.groupindex
            if not found:
                continue
            parts = found.groupdict()
            test, word, time = parts.get("test") or waiting, parts.get("word") or "", parts.get("time")
            waiting = "" if word or time else test
            if not waiting:
                yield Line(
                    test,
                    outcome=_OUTCOMES.get(word),
                    seconds=float(time) if time else None,
                    phase=parts.get("phase") or "",
                    cut_off=cut_off,
                    rerun=word in _RERUNS,
                    final=word in ("FAIL", "FAILED"),
                )


def _cleaned(text: str) -> str:
    text = text.replace("\xa0", " ")  # as a browser copies spaces
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "RERUN" in text or "num_retries_left" in text:
        text = _TORCH_RERUN.sub("RERUN", text)
    return text
