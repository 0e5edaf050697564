"""Combining and applying patches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradaudit.common.errors import InputError
from gradaudit.scan.apply import apply_patch
from gradaudit.source import patch
from gradaudit.source.patch import Change, together
from tests.helpers import git, project


@given(st.lists(st.sampled_from(["keep", "drop", "change"]), min_size=1, max_size=8), st.integers(0, 8))
def test_patches_together_make_both_their_edits(fates, middle):
    def text(edited):
        lines = [(number, fate if number in edited else "keep") for number, fate in enumerate(fates)]
        return "".join(f"{fate} {number}\n" for number, fate in lines if fate != "drop").encode()

    halves = range(middle), range(middle + 1, 9)
    patches = [{"a.py": Change(text(()), text(half))} for half in halves]
    assert together(patches)["a.py"].new == text({*halves[0], *halves[1]})


@pytest.mark.parametrize("names", [("one", "two"), ("two", "one")])
def test_two_patches_of_neighbouring_lines_apply_in_either_order(tmp_path, names):
    old = b"a\nb\nc\nd\ne\nf\n"
    one, two = ({"f": Change(old, old.replace(line, b""))} for line in (b"b\n", b"d\n"))
    project(tmp_path, {"f": old, "one": patch.diff(one, [two]), "two": patch.diff(two, [one])})
    for name in names:
        git("apply", name, cwd=tmp_path)
    assert (tmp_path / "f").read_bytes() == b"a\nc\ne\nf\n"


def test_apply_is_all_or_nothing(tmp_path):
    project(tmp_path, {"a.py": b"a", "b.py": b"edited since"})
    changes = {"a.py": Change(b"a", b"new"), "b.py": Change(b"b", b"new")}
    with pytest.raises(InputError, match=r"b\.py has changed"):
        apply_patch(tmp_path, changes)
    (tmp_path / "b.py").write_bytes(b"b")
    (tmp_path / ".b.py.gradaudit").mkdir()  # its draft cannot be written
    with pytest.raises(InputError, match="Cannot write"):
        apply_patch(tmp_path, changes)
    assert (tmp_path / "a.py").read_bytes() == b"a"
    assert not (tmp_path / ".a.py.gradaudit").exists()
    with pytest.raises(InputError, match="never edits installed packages"):
        apply_patch(tmp_path / "site-packages", changes)


def test_apply_keeps_modes_and_links(tmp_path):
    project(tmp_path, {"real.py": b"a"})
    (tmp_path / "real.py").chmod(0o755)
    (tmp_path / "link.py").symlink_to("real.py")
    apply_patch(tmp_path, {"link.py": Change(b"a", b"b")})
    assert (tmp_path / "link.py").is_symlink()
    assert ((tmp_path / "real.py").read_bytes(), (tmp_path / "real.py").stat().st_mode & 0o777) == (b"b", 0o755)
