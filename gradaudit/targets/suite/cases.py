"""From a suite's test to its case."""


def case_id(node: str, device: str) -> str:
    """Names a case. A test is one case with GPUs hidden, and another on a machine that shows it one."""
    return node if device == "cpu" else f"{node} ({device})"
