"""The installed version. Its one source is SG_VERSION in suregrad.h."""

from importlib import metadata

try:
    __version__ = metadata.version("suregrad")
except metadata.PackageNotFoundError:
    __version__ = "unknown"
