"""Fused training kernels whose gradients can be trusted.

The names in ``__all__`` are the public interface. Every submodule is private.
"""

from suregrad._core.errors import (
    BackendError,
    LogitsMaterializedWarning,
    NoLabelsWarning,
    NotFusedWarning,
)
from suregrad._core.version import __version__
from suregrad.backends import backend_info
from suregrad.doctor.detours import detour
from suregrad.doctor.diagnose import diagnose, preflight
from suregrad.doctor.monitor import Monitor
from suregrad.doctor.report import (
    Detour,
    Finding,
    PreflightError,
    Report,
    TrainingError,
    TrainingWarning,
)
from suregrad.doctor.tools import loss_judge as _loss_judge  # noqa: F401 (it appoints itself)
from suregrad.doctor.tools.check_sharding import check_sharding
from suregrad.doctor.tools.selftest import selftest
from suregrad.fusion.fuse import fuse, unfuse
from suregrad.fusion.report import FusionReport, fusion_report
from suregrad.losses.divisor import global_divisor
from suregrad.losses.functional import TokenStats, cross_entropy, linear_cross_entropy, token_stats
from suregrad.losses.modules import ChunkedLoss, CrossEntropyLoss, LinearCrossEntropyLoss
from suregrad.losses.soft.functional import (
    TopLogprobs,
    linear_divergence,
    token_logprobs,
    top_logprobs,
)
from suregrad.recurrent.module import LSTM

__all__ = [
    "LSTM",
    "BackendError",
    "ChunkedLoss",
    "CrossEntropyLoss",
    "Detour",
    "Finding",
    "FusionReport",
    "LinearCrossEntropyLoss",
    "LogitsMaterializedWarning",
    "Monitor",
    "NoLabelsWarning",
    "NotFusedWarning",
    "PreflightError",
    "Report",
    "TokenStats",
    "TopLogprobs",
    "TrainingError",
    "TrainingWarning",
    "__version__",
    "backend_info",
    "check_sharding",
    "cross_entropy",
    "detour",
    "diagnose",
    "fuse",
    "fusion_report",
    "global_divisor",
    "linear_cross_entropy",
    "linear_divergence",
    "preflight",
    "selftest",
    "token_logprobs",
    "token_stats",
    "top_logprobs",
    "unfuse",
]
