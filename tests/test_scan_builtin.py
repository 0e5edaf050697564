"""The worked example: the spectral marker, from an installed copy to tests that run again."""

import os
import re
import shutil
import sys
import sysconfig

import pytest

from opinfos import op_db
from tests.helpers import FAKE_CLOCK, NO_GPU, ROOT, git, gradaudit, project, run, saved

FFT = ["--ops", "fft.*", "--check", "gradgrad", "--budget", "30s"]
SPECTRAL = "opinfos/spectral.py"


def with_the_marker(text):
    """Puts the example's marker on each fft op, whether or not the README's patch has taken it out or narrowed it."""
    bare = re.sub(r"SLOW_GRADGRAD = .*\n|, markers=\[SLOW_GRADGRAD\]|DecorateInfo, ", "", text)
    marker = 'SLOW_GRADGRAD = DecorateInfo("skip", "gradgrad is quite slow", checks=["gradgrad"])'
    marked = re.sub(r'(?m)(_input\("fft\..*)\),$', r"\1, markers=[SLOW_GRADGRAD]),", bare)
    marked = marked.replace("from gradaudit import ", "from gradaudit import DecorateInfo, ")
    return re.sub(r"(import drawn\n)\n+", rf"\1\n{marker}\n\n\n", marked)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for package in ("gradaudit", "opinfos"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {name: (ROOT / name).read_bytes() for name in ("pyproject.toml", "README.md", "tests/test_opinfos.py")}
    return project(folder, files | {SPECTRAL: with_the_marker((ROOT / SPECTRAL).read_text()).encode()})


def importing(folder, env):
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))}


def test_the_marker_is_shared_by_exactly_the_fft_ops_or_has_gone_from_all():
    marked = {op.name for op in op_db if any(m.reason == "gradgrad is quite slow" for m in op.markers)}
    assert marked in ({op.name for op in op_db if op.name.startswith("fft.")}, set())


def test_the_patch_in_the_reports_is_current(checkout):
    git("apply", "--include", SPECTRAL, ROOT / "reports/opinfos/unskip.patch", cwd=checkout)
    assert "SLOW_GRADGRAD" not in (checkout / SPECTRAL).read_text()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_patches_a_checkout(checkout, tmp_path, source):
    pip = [sys.executable, "-m", "pip", "-q"]
    local = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        assert run(*pip, "wheel", *local, ".", "-w", tmp_path, cwd=checkout).returncode == 0
        (package,) = tmp_path.glob("*.whl")
    else:
        git("add", ".", cwd=checkout)
        git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "all", cwd=checkout)
        package = f"git+{checkout.as_uri()}"
    site = tmp_path / "site-packages"
    assert run(*pip, "install", *local, "--target", site, package, cwd=tmp_path).returncode == 0
    env = importing(site, importing(sysconfig.get_path("purelib"), FAKE_CLOCK))
    if source == "git":  # from here on it is the same copy
        assert "gradgrad is quite slow" in run(site / "bin/gradaudit", "list", cwd=tmp_path, env=env).stdout
        return

    done = run(site / "bin/gradaudit", "scan", *FFT, "--ci-devices", "cpu", "--apply", cwd=tmp_path, env=env)
    assert done.returncode == 2 and "never edits installed packages" in done.stderr
    assert saved(tmp_path)["root"] == str(site)
    assert [m["verdict"] for m in saved(tmp_path)["markers"] if m["in_scope"]] == ["remove"]
    report = (tmp_path / "reports/gradaudit/report.md").read_text()
    assert re.search(r"\| fft\.fft \| \d+\.\d{3} \| \d+\.\d{3} \|", report)
    assert all(re.search(rf"\| fft\.{op} \| - \| \d+\.\d{{3}} \|", report) for op in ("ihfft", "rfft", "rfftn"))

    pytest_run = [sys.executable, "-m", "pytest", "-q", "-k", "gradgrad-fft and cpu"]
    before = (checkout / SPECTRAL).read_text()
    git("apply", tmp_path / "reports/gradaudit/unskip.patch", cwd=checkout)
    assert with_the_marker((checkout / SPECTRAL).read_text()) == before
    assert re.search(r"^34 passed, \d+ deselected", run(*pytest_run, cwd=checkout).stdout, re.MULTILINE)


def test_without_a_gpu_it_narrows_and_evidence_from_one_removes(checkout, tmp_path):
    env = importing(checkout, FAKE_CLOCK)
    done = gradaudit("scan", *FFT, cwd=tmp_path, env=env)
    assert 'checks=["gradgrad"], devices=["cuda"])' in (tmp_path / "reports/gradaudit/unskip.patch").read_text()
    assert "--device cuda" in done.stdout and "--ci-devices cpu" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr and done.stdout.isascii()

    (marker,) = (m for m in saved(tmp_path)["markers"] if m["in_scope"])
    on_gpu = [case.split("-") for case in marker["covers"] if "cuda" in case]
    lines = [
        f"test_fn_gradgrad_{op.replace('.', '_')}_cuda_{dtype} (__main__.TestBwdGradientsCUDA) ... ok (0.250s)\n"
        for _, op, _, dtype in on_gpu
    ]

    def verdict(log, *options):
        (tmp_path / "ci.log").write_text("".join(log))
        gradaudit(
            "report", "reports/gradaudit/results.json", "ci.log", "--out", "merged", *options, cwd=tmp_path, env=env
        )
        (found,) = (m for m in saved(tmp_path, "merged")["markers"] if m["in_scope"])
        return found["verdict"]

    assert verdict(lines, "--log-mode", "full") == "remove"
    assert verdict(lines[1:], "--log-mode", "full") == "narrow"
    assert verdict(lines) == "narrow"


@pytest.mark.cuda
def test_a_scan_on_a_gpu_completes_one_without(checkout, tmp_path):
    env = importing(checkout, NO_GPU)
    gradaudit("scan", *FFT, "--out", "cpu", cwd=tmp_path, env=env)
    gradaudit("scan", *FFT, "--device", "cuda", "--out", "gpu", cwd=tmp_path, env=importing(checkout, os.environ))
    gradaudit("report", "cpu/results.json", "gpu/results.json", cwd=tmp_path, env=env)
    assert [m["verdict"] for m in saved(tmp_path)["markers"] if m["in_scope"]] == ["remove"]
    assert "on cuda, full mode, machine B" in (tmp_path / "reports/gradaudit/report.md").read_text()
