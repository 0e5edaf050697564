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
    **dict.fromkeys(["FAIL", "FAILED", "SUBFAILED", "SUBFAIL", "RERUN", "unexpected success"], Outcome.FAIL),
    **dict.fromkeys(["skip", "skipped", "SKIPPED", "SUBSKIPPED", "XPASS"], Outcome.SKIPPED),
    **dict.fromkeys(["expected failure", "XFAIL"], Outcome.XFAIL),
    "ERROR": Outcome.ERROR,
}
_WORD = "|".join(sorted(_OUTCOMES, key=len, reverse=True))
_TIME = r"\d+(?:\.\d+)?"
_NODE = r"(?<![^\s\]])[^\s:\]]+\.py::[^\s\[]+(?:\[.*?\](?=\s|$))?"
_UNIT = r"(?<!\S)\w+ \([\w.]+\)"
_RESULT = rf"(?P<word>{_WORD})\b(?:.*?[(\[](?P<time>{_TIME})s[)\]])?"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<!\S)(?P<time>{_TIME})s +(?P<phase>setup|call|teardown) +(?P<test>{_NODE})",  # pytest --durations
        rf"(?<!\S)(?P<time>{_TIME})s +(?P<test>{_UNIT})",  # unittest --durations
        rf"(?P<test>{_UNIT})(?: [(\[].*[)\]])? \.\.\. ?(?:{_RESULT})?",  # unittest -v
        rf"(?<!\S)(?P<word>{_WORD})\b(?:\(.*?\)|\[.*?\])*:? (?P<test>{_NODE}|{_UNIT})",  # xdist, and summaries
        rf"(?P<test>{_NODE})(?: <- \S+)? (?:{_RESULT})?",  # pytest -v
    )
]
# The result of a test that printed something, on a later line and after any timestamp.
_LATE_RESULT = re.compile(
    rf"^[\d\s:.TZ-]*(?:[A-Z][a-z]{{2}} [\d :]+)?\s*(?=(?:{_WORD})(?:\s*$| [(\['\"]| +\[)){_RESULT}"
)
_SHORT_LIST = re.compile(r"slowest \d+ (?:test )?durations")


class Line(NamedTuple):
    test: str  # a pytest node id, or `method (module.Class)`
    outcome: Outcome | None = None
    seconds: float | None = None
    phase: str = ""  # setup, call or teardown; empty for the whole test
    cut_off: bool = False  # from a list of only the slowest phases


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
    signs = {"failure": Outcome.FAIL, "error": Outcome.ERROR, "skipped": Outcome.SKIPPED}
    signs |= dict.fromkeys(["rerun", "rerunFailure", "flakyFailure"], Outcome.FAIL)
    open_elements = []
    try:
        for event, element in ElementTree.iterparse(path, ("start", "end")):
            if event == "start":
                open_elements.append(element)
                continue
            open_elements.pop()
            if element.tag == "testcase":
                outcome = next((signs[tag] for tag in signs if element.find(tag) is not None), Outcome.PASS)
                test = f"{element.get('name', '')} ({element.get('classname', '')})"
                time = element.get("time", "")
                yield Line(test, outcome, float(time) if re.fullmatch(rf"{_TIME}(?:[eE]-?\d\d?)?", time) else None)
                if open_elements:
                    open_elements[-1].clear()  # keeps memory flat
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML: {error}.") from error


def _text(path: Path, of_interest: Callable[[str], bool]) -> Iterator[Line]:
    waiting, cut_off = "", False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while text := file.readline(_LONGEST_LINE):
            text = text.replace("\xa0", " ")  # as a browser copies spaces
            if "slowest" in text:
                cut_off = bool(_SHORT_LIST.search(text))
            named = ".py::" in text or ("test" in text and " (" in text)
            if named and not of_interest(text):
                named, waiting = False, ""
            if not named and not waiting:
                continue
            text = _COLOUR.sub("", text) if "\x1b" in text else text
            found = next(filter(None, (pattern.search(text) for pattern in _PATTERNS)), None) if named else None
            found = found or (_LATE_RESULT.match(text) if waiting else None)
            if not found:
                continue
            parts = found.groupdict()
            test, word, time = parts.get("test") or waiting, parts.get("word"), parts.get("time")
            waiting = "" if word or time else test
            if not waiting:
                seconds = float(time) if time else None
                yield Line(test, _OUTCOMES[word] if word else None, seconds, parts.get("phase") or "", cut_off)
