"""A scan on two real Ray nodes, each in a network namespace that has no route out."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec

import pytest

from tests.databases import database, outcomes, verdicts
from tests.helpers import GRADAUDIT, NO_GPU, gradaudit, project, saved, wait_for

pytestmark = pytest.mark.skipif(
    not (find_spec("ray") and shutil.which("ip") and os.geteuid() == 0),
    reason="needs Ray, and root with iproute2 to make network namespaces",
)

ENV = NO_GPU | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
ADDRESSES = {"head": "10.77.0.1", "other": "10.77.0.2"}
SOURCE = database("""
    def traced(make):
        node = os.environ.get("NODE", "local")
        with open(node, "a") as file:
            file.write(".")
        if node == "other" and os.path.getsize(node) > 3:  # its second case: wait here to be lost
            with open("waiting", "w") as file:
                file.write(".")
            time.sleep(600)
        while node == "head" and not os.path.getsize("waiting"):
            time.sleep(0.05)
        yield SampleInput(make(2))

    def op(name, function, samples=traced):
        return OpInfo(name, samples, op=function, checks=["grad"], markers=markers.pop())

    markers = [
        [DecorateInfo("skip", "slow")],
        [DecorateInfo("skip", "slow")],
        [DecorateInfo("skip", "slow")],
        [DecorateInfo("skip", "slow")],
        [DecorateInfo("skip", "slow")],
        [DecorateInfo("skip", "slow")],
    ]
    op_db = [op(f.__name__, f) for f in (torch.sin, torch.cos, torch.exp, torch.tanh)]
    op_db += [op("crash", lambda x: ctypes.string_at(0)), op("large", plodding, large)]
""")


def ip(*args):
    return subprocess.run(["ip", *args], check=True, text=True, capture_output=True).stdout


def kill_all_in(namespace):
    for pid in ip("netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.fixture
def cluster():
    """Gives each node's namespace."""
    spaces = {node: f"gradaudit-{os.getpid()}-{node}" for node in ADDRESSES}
    folder = tempfile.mkdtemp(prefix="ray")  # short, because Ray keeps sockets there
    for space in spaces.values():
        ip("netns", "add", space)
    try:
        ip("link", "add", "wire", "netns", spaces["head"], "type", "veth", "peer", "wire", "netns", spaces["other"])
        quick_checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 3,
        }
        roles = {
            "head": [
                "--head",
                "--include-dashboard=false",
                "--temp-dir",
                folder,
                "--system-config",
                json.dumps(quick_checks),
            ],
            "other": ["--address", f"{ADDRESSES['head']}:6379"],
        }
        for node, space in spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[node]}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", space, "link", "set", link, "up")
            assert "default" not in ip("-n", space, "route")
        for node, space in spaces.items():
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", *roles[node], "--disable-usage-stats"]
            size = ["--node-ip-address", ADDRESSES[node], "--num-cpus", "1", "--object-store-memory", "100000000"]
            subprocess.run(["ip", "netns", "exec", space, *start, *size], env=ENV | {"NODE": node}, check=True)
        yield spaces
    finally:
        for space in spaces.values():
            kill_all_in(space)
            ip("netns", "delete", space)
        shutil.rmtree(folder, ignore_errors=True)


def test_losing_a_node_loses_no_result(cluster, tmp_path):
    project(tmp_path, {"db.py": SOURCE} | dict.fromkeys(["head", "other", "local", "waiting"], ""))
    scan = ["scan", "db.py:op_db", "--ci-devices", "cpu", "--budget", "6s"]
    on_cluster = [*GRADAUDIT, *scan, "--ray", f"{ADDRESSES['head']}:6379", "--out", "ray"]
    process = subprocess.Popen(["ip", "netns", "exec", cluster["head"], *on_cluster], cwd=tmp_path, env=ENV)
    wait_for(lambda: (tmp_path / "waiting").read_text() or process.poll() is not None)
    kill_all_in(cluster["other"])
    assert process.wait(300) == 1
    assert (tmp_path / "other").read_text() == "...." and not (tmp_path / "local").read_text()

    gradaudit(*scan, cwd=tmp_path, status=1)
    local, remote = saved(tmp_path), saved(tmp_path, "ray")
    assert outcomes(remote) == outcomes(local) and len(outcomes(local)) == 6
    assert verdicts(remote) == verdicts(local)
    assert sorted(verdicts(local).values()) == ["broken", *["remove"] * 4, "switch"]
