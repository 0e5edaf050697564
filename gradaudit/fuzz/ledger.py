"""The findings of this run and of earlier ones, and their files."""

import re
from collections import Counter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gradaudit.common import store
from gradaudit.common.files import digest, write_all
from gradaudit.fuzz.hunt import Failure, Followed
from gradaudit.fuzz.records import FORMAT, Fault, Finding, Judgement, Results

RECORD, REPORT, REPRODUCTIONS = "fuzz.json", "fuzz.md", "findings"
_MOST_ATTEMPTS = 4  # examples of one fault that are followed up before it is left unconfirmed


class Ledger:
    def __init__(self, out: Path, target: str) -> None:
        self._out, self._target = out, target
        past = store.read(out / RECORD, Results, FORMAT).findings if (out / RECORD).exists() else ()
        self._others = [finding for finding in past if finding.target != target]
        self._findings = {
            f.fault: replace(f, status="earlier") if f.status == "confirmed" else f for f in past if f.target == target
        }
        self._seen: Counter[Fault] = Counter()
        self._attempts: Counter[Fault] = Counter()
        self._pending: set[Fault] = set()

    @property
    def findings(self) -> tuple[Finding, ...]:
        ours = (replace(f, examples=self._seen[f.fault] or f.examples) for f in self._findings.values())
        return (*sorted(ours, key=lambda f: msgspec.structs.astuple(f.fault)), *self._others)

    def replays(self, chosen: set[tuple[str, str]]) -> list[Failure]:
        """Lists the past findings of these ops and devices."""
        past = [f for f in self._findings.values() if (f.fault.op, f.fault.device) in chosen]
        self._pending.update(f.fault for f in past)
        return [Failure(f.example, Judgement("failed", f.message, f.fault)) for f in past]

    def has_file(self, fault: Fault) -> bool:
        return bool(file := self._findings[fault].file) and (self._out / file).is_file()

    def note(self, failure: Failure) -> bool:
        """Counts an example that has failed, and says whether to follow it up: not if it is a duplicate."""
        fault = failure.judgement.fault
        assert fault
        self._seen[fault] += 1
        first = Finding(target=self._target, fault=fault, example=failure.example, message=failure.judgement.message)
        status = self._findings.setdefault(fault, first).status
        if status == "confirmed" or fault in self._pending or self._attempts[fault] >= _MOST_ATTEMPTS:
            return False
        self._pending.add(fault)
        self._attempts[fault] += 1
        return True

    def settle(self, followed: Followed) -> None:
        fault = followed.failure.judgement.fault
        assert fault
        self._pending.discard(fault)
        finding = self._findings[fault]
        if followed.again is None:
            if followed.finished and followed.failure.batch is None:
                self._findings[fault] = replace(finding, status="gone")
                if not finding.file:
                    del self._findings[fault]
            return
        example, judgement = followed.again.example, followed.again.judgement
        assert judgement.fault  # it may have been declared as known since, or no longer be
        finding = replace(
            finding, fault=judgement.fault, example=example, message=judgement.message, status="confirmed"
        )
        if followed.source:
            finding = replace(finding, call=followed.call, file=self._free_name(finding, followed.source.encode()))
            write_all({self._out / finding.file: followed.source.encode()})
        if judgement.fault != fault and judgement.fault not in self._findings:
            del self._findings[fault]
            fault = judgement.fault
        self._findings[fault] = finding
        self._seen[fault] = self._seen[fault] or 1

    def _free_name(self, finding: Finding, source: bytes) -> str:
        """Names the file after its contents, so that it never replaces another, or a user's changes to one."""
        fault = finding.fault
        words = re.sub(
            r"[^A-Za-z0-9]+", "_", f"{fault.op.removeprefix('nn.functional.')[:80]} {fault.check or fault.kind}"
        )
        mark = digest(source)
        while (path := self._out / REPRODUCTIONS / f"test_{words.strip('_')}_{mark[:6]}.py").exists():
            if path.read_bytes() == source:
                break
            mark = digest(mark.encode())
        return f"{REPRODUCTIONS}/{path.name}"
