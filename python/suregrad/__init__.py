"""Fused training kernels whose gradients can be trusted.

The names in ``__all__`` are the public interface. Every submodule is private.
"""

from suregrad.backends import backend_info
from suregrad.errors import BackendError, NoLabelsWarning
from suregrad.losses.functional import TokenStats, cross_entropy, linear_cross_entropy, token_stats
from suregrad.losses.modules import CrossEntropyLoss
from suregrad.version import __version__

__all__ = [
    "BackendError",
    "CrossEntropyLoss",
    "NoLabelsWarning",
    "TokenStats",
    "__version__",
    "backend_info",
    "cross_entropy",
    "linear_cross_entropy",
    "token_stats",
]
