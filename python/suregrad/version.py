"""The installed version. Its one source is SG_VERSION in suregrad.h."""

from importlib import metadata

import torch

try:
    __version__ = metadata.version("suregrad")
except metadata.PackageNotFoundError:
    __version__ = "unknown"

# Sharded losses and the gpu backend need it.
TORCH_IS_RECENT = torch.__version__ >= "2.13.0.dev"
