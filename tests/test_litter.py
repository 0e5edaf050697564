"""What is removed after a run, and above all what is not."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from gradaudit.workers.checkout import Checkout
from gradaudit.workers.traces import tracing

NAMES = st.sampled_from(["old", "older", "a", "b"])
STEPS = st.lists(st.tuples(st.sampled_from(["append", "rename", "link"]), NAMES, NAMES), max_size=6)


def checkout_in(folder):
    for name in ("root", "scratch"):
        (folder / name).mkdir()
    return folder / "root", Checkout(folder / "scratch", None)


@given(steps=STEPS, inside=st.booleans())
@example(steps=[("append", "a", "a"), ("rename", "old", "a"), ("rename", "a", "old")], inside=False)
def test_no_older_content_is_lost(steps, inside):
    with tempfile.TemporaryDirectory() as name:
        root, checkout = checkout_in(Path(name))
        home = root if inside else root.parent
        for old in ("old", "older"):
            (home / old).write_text(f"<{old}>")

        def older_contents():
            return {
                old
                for path in home.iterdir()
                if path.is_file()
                for old in ("old", "older")
                if f"<{old}>" in path.read_text()
            }

        with checkout.turn(str(root), lambda: None, alone=True) as turn:
            with tracing(turn.journal):
                for step, first, second in steps:
                    if step == "append":
                        with (home / first).open("a") as file:
                            file.write(".")
                    elif step == "rename" and (home / first).exists():
                        (home / first).rename(home / second)
                    elif (home / first).exists() and not (home / second).exists():
                        (home / second).hardlink_to(home / first)
            before = older_contents()
        assert older_contents() == before


def test_what_others_write_meanwhile_stays(tmp_path):
    root, checkout = checkout_in(tmp_path)
    with checkout.turn(str(root), lambda: None, alone=True) as turn:
        with tracing(turn.journal):
            (root / "cache").mkdir()
            subprocess.run(["touch", root / "cache/ours", root / "ours"], check=True)
        for name in ("theirs", "cache/theirs"):
            (root / name).touch()
    assert sorted(str(path.relative_to(root)) for path in root.rglob("*")) == ["cache", "cache/theirs", "theirs"]
    assert turn.littered and turn.unsure and not turn.is_void


def test_a_run_beside_one_that_litters_is_void(tmp_path):
    root, checkout = checkout_in(tmp_path)
    stopped = []
    with checkout.turn(str(root), lambda: stopped.append("writer"), alone=False) as writer:
        with checkout.turn(str(root), lambda: stopped.append("reader"), alone=False) as reader, tracing(writer.journal):
            (root / "cache").touch()
        assert (root / "cache").exists()  # its maker is still running
    assert reader.is_void and writer.is_void and stopped == ["reader", "writer"] and not list(root.iterdir())


def test_a_checkout_with_such_modes_of_its_own_is_not_judged_by_them(tmp_path):
    root, checkout = checkout_in(tmp_path)
    (root / "old").touch(0o604)
    with checkout.turn(str(root), lambda: None, alone=True):
        (root / "saved by an editor").touch(0o604)
    assert len(list(root.iterdir())) == 2


def test_a_folder_that_is_moved_aside_and_back_keeps_its_files(tmp_path):
    root, checkout = checkout_in(tmp_path)
    (config := tmp_path / "config").mkdir()
    (config / "file").write_text("mine")
    with checkout.turn(str(root), lambda: None, alone=True) as turn, tracing(turn.journal):
        config.rename(tmp_path / "aside")
        config.mkdir()
        (config / "file").touch()
        shutil.rmtree(config)
        (tmp_path / "aside").rename(config)
    assert (config / "file").read_text() == "mine"
