"""Fused training kernels whose gradients can be trusted.

The names in ``__all__`` are the public interface. Every submodule is private.
"""

from suregrad.backends import backend_info
from suregrad.errors import BackendError, NoLabelsWarning
from suregrad.losses.functional import linear_cross_entropy
from suregrad.version import __version__

__all__ = [
    "BackendError",
    "NoLabelsWarning",
    "__version__",
    "backend_info",
    "linear_cross_entropy",
]
