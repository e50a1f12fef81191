"""Fails unless the installed suregrad has its C library, and runs it on torch's own threads.

The release workflow runs this on every wheel. Usage: check_install.py
"""

import sys
import warnings
from importlib import metadata

import suregrad  # isort: skip (before torch, which is the harder order for the loader)
import threadpoolctl
import torch

from suregrad.backends import library, openmp


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(f"check_install: {problem}")


def main() -> None:
    warnings.filterwarnings("error", module="suregrad")
    torch.set_num_threads(2)
    info = suregrad.backend_info()
    require(not info["library_error"], info["library_error"])
    require(openmp.borrows(library.require()), "the library does not borrow torch's OpenMP")
    require(info["threads"] == 2, "the library runs on one thread")

    files = [file.name for file in metadata.files("suregrad") or ()]
    binaries = [name for name in files if {"so", "dylib", "dll"} & set(name.split(".")[1:])]
    require(len(binaries) == 1, f"the package should hold one library, but has {binaries}")

    torch.manual_seed(0)
    hidden = torch.randn(256, 128, requires_grad=True)
    head = (torch.randn(4096, 128) / 8).requires_grad_()
    labels = torch.randint(4096, (256,))
    loss = suregrad.linear_cross_entropy(hidden, head, labels, backend="native")
    exact = torch.nn.functional.cross_entropy(hidden.double() @ head.double().T, labels)
    torch.testing.assert_close(loss, exact.float())
    gradients = [torch.autograd.grad(each, (hidden, head)) for each in (loss, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)

    pools = threadpoolctl.threadpool_info()
    runtimes = [pool["filepath"] for pool in pools if pool["user_api"] == "openmp"]
    # On Windows torch also loads Intel's library of stubs, which has no threads.
    runtimes = [path for path in runtimes if "libiompstubs" not in path]
    require(len(runtimes) == 1, f"there should be one OpenMP runtime, but there are {runtimes}")
    print(f"{suregrad.__file__} runs {info['isa']} on torch {torch.__version__} and {runtimes}")


if __name__ == "__main__":
    main()
