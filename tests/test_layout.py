"""Rules of the layout that the import contracts cannot state."""

import ast
import sys
from collections import defaultdict

from tests.databases import database
from tests.helpers import ROOT, project, run

JOBS = {"scan", "fuzz", "bench", "cover"}
MODULES = {path.relative_to(ROOT / "gradaudit"): ast.parse(path.read_text()) for path in ROOT.glob("gradaudit/**/*.py")}


def test_only_jobs_share_the_name_of_a_class():
    homes = defaultdict(list)
    for path, module in MODULES.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.parts[0])
    shared = {name: packages for name, packages in homes.items() if len(packages) > 1}
    assert {name for name, found in shared.items() if len(set(found) & JOBS) < len(found)} == set()
    assert set(shared) == {"Finding", "Options", "Results", "Session", "Verdict"}


def test_each_remote_module_is_the_one_that_mypy_checks():
    pairs = []
    for branch in (node for module in MODULES.values() for node in module.body if isinstance(node, ast.If)):
        imports = (node for node in branch.body if isinstance(node, ast.ImportFrom))
        typed = {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        remote = (node for node in branch.orelse if "RemoteModule" in ast.unparse(node))
        pairs += [(node.value.args[0].value, typed.get(node.targets[0].id)) for node in remote]
    assert len(pairs) == sum(ast.unparse(module).count("= RemoteModule(") for module in MODULES.values()) - 1
    assert all(remote == typed for remote, typed in pairs)


def test_no_command_imports_torch_into_its_own_process(tmp_path):
    source = database("op_db = [OpInfo('sin', small, checks=['grad'], markers=[DecorateInfo('skip', 'slow')])]")
    suite = "import pytest, torch\n@pytest.mark.slow\ndef test_it(): torch.autograd.gradcheck(abs, x)\n"
    suite += "x = torch.ones(1, dtype=torch.float64, requires_grad=True)"
    commands = [
        "scan db.py:op_db --budget 1h",
        "scan test_it.py --budget 1h",
        "cover test_it.py",
        "report reports/gradaudit",
        "fuzz db.py:op_db --examples 1 --time 1h",
        "bench db.py:op_db --mode plain --processes 1 --min-time 1ms",
    ]
    script = f"""
import sys
from gradaudit.cli import main
for command in {commands}:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, command
assert "torch" not in sys.modules
"""
    done = run(sys.executable, "-c", script, cwd=project(tmp_path, {"db.py": source, "test_it.py": suite}))
    assert done.returncode == 0, done.stderr
