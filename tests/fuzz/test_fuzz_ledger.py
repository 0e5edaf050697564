"""The budget and the book of findings, with a fake clock and no workers."""

import json
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gradaudit.common import store
from gradaudit.fuzz.hunt import Budget, Failure, Followed, Settings
from gradaudit.fuzz.ledger import RECORD, Ledger
from gradaudit.fuzz.records import Batch, Example, Fault, Judgement, Results
from gradaudit.fuzz.session import Session

FAULT = Fault("../op", "cpu", "mismatch", "grad")
FAILURE = Failure(Example("../op", "float64", (), ()), Judgement("failed", "wrong", FAULT), Batch("../op", "cpu", 0, 1))


def reopened(ledger, folder, target="ops"):
    fields = {"command": "", "seed": 0, "seconds": 0, "environments": (), "tallies": ()}
    store.save(Results(target="ops", findings=ledger.findings, **fields), folder / RECORD)
    return Ledger(folder, target)


def confirmed(folder):
    ledger = Ledger(folder, "ops")
    assert ledger.note(FAILURE) and not ledger.note(FAILURE)
    ledger.settle(Followed(FAILURE, FAILURE, "source"))
    return ledger


def test_no_job_starts_after_the_budget(tmp_path):
    now, ran = [0], []

    class Slot:
        device = "cpu"

        def run(self, _, job):
            now[0] += 3
            ran.append(job.keywords["batch"].op)

    settings = Settings(None, None, Budget(10, lambda: now[0]), timeout=1, memory=1, folder=tmp_path)
    list(Session(settings, [("a", "cpu"), ("b", "cpu")], Ledger(tmp_path, "ops"), 0, None).run([Slot()]))
    assert sorted(ran) == ["a", "a", "b", "b"]


def test_a_fault_that_never_repeats_stays_unconfirmed_and_is_forgotten_after_a_replay(tmp_path):
    ledger, attempts = Ledger(tmp_path, "ops"), 0
    while ledger.note(FAILURE):
        attempts += 1
        ledger.settle(Followed(FAILURE))
    assert attempts > 1 and [finding.status for finding in ledger.findings] == ["unconfirmed"]
    ledger = reopened(ledger, tmp_path)
    (replay,) = ledger.replays({("../op", "cpu")})
    ledger.settle(Followed(replay, finished=False))
    assert len(ledger.findings) == 1
    ledger.settle(Followed(replay))
    assert ledger.findings == ()


def test_a_reproduction_stays_in_its_folder_and_never_replaces_an_edited_one(tmp_path):
    file = tmp_path / confirmed(tmp_path).findings[0].file
    assert file.parent == tmp_path / "findings"
    file.write_text("edited")
    assert (tmp_path / confirmed(tmp_path).findings[0].file).read_text() == "source"
    assert file.read_text() == "edited"


def test_a_finding_becomes_known_when_a_marker_is_added(tmp_path):
    ledger = reopened(confirmed(tmp_path), tmp_path)
    (replay,) = ledger.replays({("../op", "cpu")})
    ledger.settle(
        Followed(replay, replay._replace(judgement=Judgement("failed", "", replace(FAULT, known="a reason"))))
    )
    assert [(finding.fault.known, finding.status) for finding in ledger.findings] == [("a reason", "confirmed")]


def test_another_targets_findings_are_kept_and_not_replayed(tmp_path):
    first = confirmed(tmp_path)
    other = reopened(first, tmp_path, "other")
    assert other.replays({("../op", "cpu")}) == [] and other.findings == first.findings


def test_a_file_of_format_1_opens_whole():
    """The fixture is a released format: add a new one beside it rather than change it."""
    path = Path(__file__).with_name("format-1.json")
    record = store.read(path, Results, 1)
    assert [finding.fault.check for finding in record.findings] == ["gradgrad"]
    assert json.loads(path.read_text()).items() <= json.loads(msgspec.json.encode(record)).items()
