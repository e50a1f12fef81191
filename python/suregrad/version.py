"""The installed version, whose one source is SG_VERSION in suregrad.h, and the age of torch."""

from importlib import metadata

import torch

try:
    __version__ = metadata.version("suregrad")
except metadata.PackageNotFoundError:
    __version__ = "unknown"

# Sharded losses and the gpu backend need it.
TORCH_IS_RECENT = torch.__version__ >= "2.13.0.dev"


def require_recent_torch(what: str) -> None:
    if not TORCH_IS_RECENT:
        raise RuntimeError(f"{what} needs torch 2.13 or newer, but this is {torch.__version__}.")
