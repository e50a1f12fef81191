"""Where torch's compiled code is."""

import torch


def extension_path() -> str:
    """torch's extension module, which depends on all of its shared libraries."""
    return str(torch._C.__file__)
