"""What one test can change for all that run after it in the same process."""

from pathlib import Path

import torch


def settings() -> dict[str, object]:
    return {
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "grad mode": torch.is_grad_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "the working directory": Path().stat().st_ino,
    }
