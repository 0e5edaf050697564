"""Crashes, hangs, memory and signals."""

import os
import signal
import subprocess

import psutil
import pytest

from gradaudit.common import clock
from gradaudit.scan.measure import Job, measure
from gradaudit.scan.records import Engine
from gradaudit.scan.worker import timing
from gradaudit.targets.database.kind import DatabaseLoading
from gradaudit.targets.records import Case, TargetSpec
from gradaudit.workers.pool import Pool, Recipe
from gradaudit.workers.slots import LocalSlot, SlotLost, drain
from tests.databases import database, outcomes
from tests.helpers import FAKE_CLOCK, GRADAUDIT, NO_GPU, gradaudit, project, saved, wait_for

HOSTILE = database("""
    import pathlib, signal

    def segfault(x):
        return ctypes.string_at(0)

    def hang(x, noticed=True):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with open("pids.part", "w") as file:
            file.write(f"{os.getpid()} {os.getppid()} {child.pid}")
        os.rename("pids.part", "pids")
        if noticed:
            pathlib.Path("stuck").write_text(str(os.getpid()))
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):  # holds the GIL, and no signal ends the wait
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    def glutton(x):
        eaten = [torch.ones(1 << 23) for _ in range(40)]
        signal.pause()

    def impossible(x):
        return torch.empty(1 << 50)

    def quits(x):
        os._exit(3)

    def counted(x):
        with open("calls", "a") as file:
            file.write(".")
        return x.sin()

    def waits(x):
        return x.sin() if os.path.exists("go") else hang(x, noticed=False)

    def ops(*functions):
        return [OpInfo(f.__name__, small, op=f, checks=["grad"]) for f in functions]

    op_db = ops(torch.sin, segfault, hang, glutton, impossible, quits, torch.cos)
    endless = ops(hang)
    interrupted = ops(counted, waits)
""")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_disaster_costs_its_own_case(tmp_path):
    project(tmp_path, {"db.py": HOSTILE, "pids": ""})
    options = ["--all", "--timeout", "4s", "--memory", "200M", "--engine", "torch", "--jobs", "1"]
    done = gradaudit("scan", "db.py:op_db", *options, cwd=tmp_path, status=1)
    assert outcomes(saved(tmp_path)) == {
        "sin": "pass",
        "segfault": "crash",
        "hang": "timeout",
        "glutton": "out_of_memory",
        "impossible": "out_of_memory",
        "quits": "crash",
        "cos": "pass",
    }
    assert "Segmentation fault" in done.stdout and "exited with status 3" in done.stdout
    wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_the_real_clock_stops_native_code(tmp_path):
    options = ["--all", "--timeout", "1s", "--engine", "torch"]
    gradaudit("scan", "db.py:endless", *options, cwd=project(tmp_path, {"db.py": HOSTILE}), env=NO_GPU)
    assert outcomes(saved(tmp_path)) == {"hang": "timeout"}
    assert saved(tmp_path)["cases"][-1]["message"].startswith("killed after")


def test_the_real_alarm_rings_until_it_is_cancelled():
    rings = []
    clock.set_alarm(0.001, lambda: rings.append(1))
    wait_for(lambda: len(rings) > 1)
    clock.cancel_alarm()
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_scan_leaves_nothing_behind_and_resumes(tmp_path, how):
    project(tmp_path, {"db.py": HOSTILE, "scratch/.keep": "", "calls": ""})
    command = ["scan", "db.py:interrupted", "--all", "--jobs", "1", "--budget", "30s"]
    process = subprocess.Popen(
        [*GRADAUDIT, *command],
        cwd=tmp_path,
        env=FAKE_CLOCK | {"TMPDIR": str(tmp_path / "scratch")},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: (tmp_path / "pids").exists() and outcomes(saved(tmp_path)))
    family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    os.killpg(process.pid, how)
    errors = process.communicate()[1].decode()
    wait_for(lambda: all(map(gone, family)))
    assert not list((tmp_path / "scratch").glob("gradaudit*")) and not (tmp_path / "pids").exists()
    assert [path.name for path in (tmp_path / "reports/gradaudit").iterdir()] == ["results.json"]
    assert outcomes(saved(tmp_path)) == {"counted": "pass"}
    assert how is signal.SIGKILL or (process.returncode == 130 and "to resume" in errors and "Traceback" not in errors)

    calls = (tmp_path / "calls").read_text()
    (tmp_path / "go").touch()
    assert "Resuming" in gradaudit(*command, cwd=tmp_path).stderr
    assert outcomes(saved(tmp_path)) == {"counted": "pass", "waits": "pass"}
    assert (tmp_path / "calls").read_text() == calls


@pytest.mark.parametrize("threaded", [False, True], ids=["no fork", "the target starts a thread"])
def test_lasting_workers_do_not_blame_a_case_for_the_one_before(tmp_path, threaded):
    source = database(f"""
        import threading
        if {threaded}:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        poisoned = []

        def poisons(x):
            poisoned.append(1)
            return x.sin()

        def victim(x):
            return ctypes.string_at(0) if poisoned else x.sin()

        op_db = [OpInfo(f.__name__, small, op=f) for f in (poisons, victim)]
    """)
    loading = DatabaseLoading(TargetSpec("db.py:op_db", str(project(tmp_path, {"db.py": source}))))
    with Pool(fork=threaded) as pool:
        pids = []
        for op in ("poisons", "victim"):
            case = Case(id=op, op=op, check="grad", device="cpu", dtype="float64")
            for _ in range(2):
                with pool.lease(Recipe(loading, timing.warm)) as worker:
                    pids.append(worker.pid)
            job = Job(
                loading=loading,
                reuses_workers=True,
                case=case,
                engine=Engine.TORCH,
                seconds=1e6,
                memory=1 << 30,
                root=str(tmp_path),
            )
            row, *_ = measure(LocalSlot(pool), job)
            assert (row.outcome, len(row.seconds)) == ("pass" if op == "poisons" else "skipped", 3)
    assert row.cause == "flaky" and "then passed in a fresh process: Segmentation fault" in row.message
    assert len(set(pids)) == 1


def test_importing_a_library_is_not_billed_to_a_case(tmp_path):
    source = database("""
        sys.path.append("site-packages")

        def lazy(x):
            import heavy
            return x.sin()

        op_db = [OpInfo("lazy", small, op=lazy, checks=["grad"], markers=[DecorateInfo("skip", "slow")])]
    """)
    project(tmp_path, {"db.py": source, "site-packages/heavy.py": "import time; time.sleep(1.5)"})
    gradaudit("scan", "db.py:op_db", "--budget", "30s", cwd=tmp_path)
    assert max(saved(tmp_path)["cases"][-1]["seconds"]) < 1.5


def test_the_job_of_a_lost_slot_goes_to_another():
    class Fake:
        device = "cpu"

        def __init__(self, lost):
            self.lost = lost

        def run(self, task, job):
            if self.lost:
                raise SlotLost
            return task(None, job)

    found = drain([Fake(True), Fake(False)], lambda _, job: job * 2, {"cpu": iter([1, 2, 3])})
    assert sorted(filter(None, found)) == [2, 4, 6]


def test_each_gpu_worker_sees_only_its_own_and_cpu_workers_see_none(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-first, GPU-second")
    source = database(
        "print(os.environ['CUDA_VISIBLE_DEVICES'], file=open('seen', 'a'))\nop_db = [OpInfo('sin', small)]"
    )
    loading = DatabaseLoading(TargetSpec("db.py:op_db", str(project(tmp_path, {"db.py": source}))))
    with Pool() as pool:
        for gpu in (None, 1):
            with pool.lease(Recipe(loading), gpu) as worker:
                assert worker.forked == (gpu is None)
    assert (tmp_path / "seen").read_text().splitlines() == ["", "GPU-second"]
