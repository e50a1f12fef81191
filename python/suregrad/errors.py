"""Where release 0.1 defined the errors and warnings, and so where its pickles look for them."""

from suregrad._core.errors import BackendError, LogitsMaterializedWarning, NoLabelsWarning
from suregrad.doctor.report import PreflightError, TrainingError, TrainingWarning

__all__ = [
    "BackendError",
    "LogitsMaterializedWarning",
    "NoLabelsWarning",
    "PreflightError",
    "TrainingError",
    "TrainingWarning",
]
