"""A gradient checker with the strictness of torch's full mode at about the cost of its fast mode."""

from gradaudit.check.entrances.drop_in import gradcheck, gradgradcheck
from gradaudit.check.entrances.grads import check_grads
from gradaudit.check.entrances.report import Derivative, Report
from gradaudit.check.errors import GradientMismatch, Inconclusive, Place, Witness
from gradaudit.check.notices import WeakCheckWarning

__all__ = [
    "Derivative",
    "GradientMismatch",
    "Inconclusive",
    "Place",
    "Report",
    "WeakCheckWarning",
    "Witness",
    "check_grads",
    "gradcheck",
    "gradgradcheck",
]
