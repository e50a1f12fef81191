"""`suregrad info`: what a bug report needs."""

import argparse
import json
import platform
from importlib import metadata
from typing import Any

import torch

from suregrad import backends
from suregrad._core.text import printable
from suregrad._core.version import __version__
from suregrad.cli.common import command, processor_name

_PACKAGES = "numpy", "transformers", "accelerate", "peft", "trl", "triton", "torch-directml"


def add_command(commands: Any) -> None:
    command(commands, "info", "Versions, CPU features and backends, for a bug report.", _main)


def _packages() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _devices() -> list[str]:
    cards = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    others = {"mps": torch.backends.mps.is_available(), "xpu": torch.xpu.is_available()}
    names = [f"{card} ({processor_name(card)})" for card in cards]
    return ["cpu", *names, *(name for name, present in others.items() if present)]


def _main(options: argparse.Namespace) -> int:
    facts = {
        "suregrad": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **_packages(),
        "platform": platform.platform(),
        "processor": processor_name(torch.device("cpu")),
        "torch_cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "devices": _devices(),
        **backends.backend_info(),
    }
    if options.json:
        print(json.dumps({"version": 1, **facts}, indent=2))
        return 0
    for name, value in facts.items():
        if value is not None:
            shown = ", ".join(value) if isinstance(value, list) else str(value)
            print(f"{name:<22}{printable(shown)}")
    return 0
