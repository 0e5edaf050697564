"""What a freed test costs or changes beyond itself."""

from tests.databases import verdicts
from tests.helpers import gradaudit, notes, project, saved
from tests.test_scan_harm import BASE

NEIGHBOURS = {
    "conftest.py": """
        import pytest, torch

        @pytest.fixture(scope="session")
        def model():
            return torch.nn.Linear(3, 2)

        @pytest.fixture(autouse=True)
        def for_every_test():
            torch.set_anomaly_enabled(True)
    """,
    "test_fixture.py": """
        import pytest, torch
        from kit import check, slow

        @pytest.fixture(scope="module")
        def layer():
            return torch.nn.Linear(3, 2)

        @slow
        def test_innocent(): check()

        @slow
        def test_converts(layer):
            layer.double()
            check()

        @slow
        def test_innocent_too(): check()

        def test_failed_before(): assert False

        def test_forward(layer): layer(torch.ones(3))
    """,
    "test_leaks.py": """
        import os, pytest, torch, kit
        from kit import check, slow

        @pytest.fixture
        def doubles():
            torch.set_default_dtype(torch.float64)

        @slow
        def test_set_up_leaks(doubles): check()

        @slow
        def test_session_fixture(model):
            model.double()
            check()

        @slow
        def test_environment():
            os.environ["PRECISE"] = "1"
            check()

        @slow
        def test_global():
            kit.CONFIG["precise"] = True
            check()

        @slow
        def test_patches_torch():
            torch.Tensor.cuda = lambda self: self
            check()

        @slow
        def test_cleans_up(monkeypatch):
            monkeypatch.setenv("OTHER", "1")
            check()
    """,
    "test_restores.py": """
        import pytest, torch
        from kit import check, slow

        @pytest.fixture(scope="module", autouse=True)
        def threads():
            torch.use_deterministic_algorithms(True)
            yield
            torch.use_deterministic_algorithms(False)

        @slow
        def test_restored_by_its_module(): check()
    """,
    "test_undoes.py": """
        import torch
        from kit import check, slow

        def test_sets():
            torch.backends.cudnn.benchmark = True

        @slow
        def test_undoes_it():
            torch.backends.cudnn.benchmark = False
            check()
    """,
    "test_endless.py": """
        import time
        from kit import check, slow

        @slow
        def test_beside_an_endless_one(): check()

        def test_endless(): time.sleep(3600)
    """,
    "a/test_first.py": "from kit import *\ndef test_first(): pass",
    "a/test_second.py": "from kit import *\n@slow\ndef test_in_a_folder(): check()",
    "test_on_import.py": """
        import pytest, torch
        from kit import check

        pytest.skip("too slow", allow_module_level=True)
        torch.set_num_threads(3)

        def test_it(): check()
    """,
    "test_user.py": "import torch\ndef test_uses(model): model(torch.ones(3))",
}


def test_rehearsal_blames_the_right_markers(tmp_path):
    gradaudit("scan", ".", cwd=project(tmp_path, BASE | NEIGHBOURS))
    said = notes(tmp_path)
    removed = {name for name, verdict in verdicts(saved(tmp_path)).items() if verdict == "remove"}
    assert removed == {
        "test_innocent",
        "test_innocent_too",
        "test_in_a_folder",
        "test_cleans_up",
        "test_restored_by_its_module",
    }, said
    assert "test_fixture.py::test_forward fails: RuntimeError" in said["test_converts"]
    assert "changes the number of threads" in said["the whole file"]
    assert "test_endless had not ended" in said["test_beside_an_endless_one"]
    leaks = {
        "test_set_up_leaks": "the default dtype",
        "test_session_fixture": "the fixture model",
        "test_undoes_it": "cuDNN's settings",
        "test_environment": "$PRECISE",
        "test_global": "kit.CONFIG.precise",
        "test_patches_torch": "Tensor.cuda",
    }
    assert all(f"leaves {what}" in said[test] for test, what in leaks.items()), said


HIDDEN_COSTS = {
    "conftest.py": """
        import os, time, pytest, torch

        @pytest.fixture(scope="session")
        def solver():
            if os.environ.get("RUN_SLOW"):  # too slow
                x = torch.ones(1, dtype=torch.float64, requires_grad=True)
                torch.autograd.gradcheck(lambda t: time.sleep(1) or t.sin(), x)
    """,
    "test_import.py": """
        import time, pytest
        from kit import check

        pytest.skip("too slow", allow_module_level=True)
        time.sleep(5)

        def test_it(): check()
    """,
    "library/__init__.py": "from kit import *\nclass Contract:\n    @slow\n    def test_shipped(self): check()",
    "test_costs.py": """
        import os, threading
        from kit import check, slow
        from library import Contract

        def helper(wanted):
            if wanted:  # too slow
                check()

        class TestContract(Contract): pass

        def test_solver(solver): pass

        def test_helper(): helper(wanted=False)  # flaky

        @slow
        def test_thread():
            threading.Thread(target=threading.Event().wait).start()
            check()
    """,
}


def test_costs_and_causes_outside_a_test_keep_its_marker(tmp_path):
    gradaudit("scan", ".", cwd=project(tmp_path, BASE | HIDDEN_COSTS))
    assert verdicts(saved(tmp_path)) == {
        "solver": "keep",
        "the whole file": "keep",
        "Contract.test_shipped": "unproven",
        "helper": "unproven",
        "test_thread": "unproven",
    }
