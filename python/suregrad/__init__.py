"""Fused training kernels whose gradients can be trusted.

The names in ``__all__`` are the public interface. Every submodule is private.
"""

from suregrad.backends import backend_info
from suregrad.distributed.divisor import global_divisor
from suregrad.doctor.diagnose import diagnose, preflight
from suregrad.doctor.monitor import Monitor
from suregrad.doctor.report import Finding, Report
from suregrad.doctor.sharding import check_sharding
from suregrad.errors import (
    BackendError,
    LogitsMaterializedWarning,
    NoLabelsWarning,
    PreflightError,
    TrainingError,
    TrainingWarning,
)
from suregrad.fusion.heads import fuse, unfuse
from suregrad.losses.functional import TokenStats, cross_entropy, linear_cross_entropy, token_stats
from suregrad.losses.modules import ChunkedLoss, CrossEntropyLoss, LinearCrossEntropyLoss
from suregrad.recurrent.module import LSTM
from suregrad.version import __version__

__all__ = [
    "LSTM",
    "BackendError",
    "ChunkedLoss",
    "CrossEntropyLoss",
    "Finding",
    "LinearCrossEntropyLoss",
    "LogitsMaterializedWarning",
    "Monitor",
    "NoLabelsWarning",
    "PreflightError",
    "Report",
    "TokenStats",
    "TrainingError",
    "TrainingWarning",
    "__version__",
    "backend_info",
    "check_sharding",
    "cross_entropy",
    "diagnose",
    "fuse",
    "global_divisor",
    "linear_cross_entropy",
    "preflight",
    "token_stats",
    "unfuse",
]
