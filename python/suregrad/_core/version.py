"""The installed version, whose one source is SG_VERSION in suregrad.h, and the age of torch."""

from importlib import metadata

import torch

try:
    __version__ = metadata.version("suregrad")
except metadata.PackageNotFoundError:
    __version__ = "unknown"

# Sharded losses and the gpu backend need it.
RECENT_TORCH = "2.10"
TORCH_IS_RECENT = torch.__version__ >= f"{RECENT_TORCH}.0.dev"


def require_recent_torch(what: str) -> None:
    if not TORCH_IS_RECENT:
        raise RuntimeError(
            f"{what} needs torch {RECENT_TORCH} or newer, but this is {torch.__version__}."
        )
