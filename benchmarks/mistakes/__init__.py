"""Mistakes in training scripts, each beside its corrected twin, and healthy programs.

PYTHONPATH=benchmarks python -m mistakes [--route ROUTE] [--verbose] [NAME ...]
"""

from mistakes import (
    accumulation,
    gradients,
    healthy_language,
    healthy_objectives,
    healthy_recipes,
    information_flow,
    labels,
    loss_inputs,
    modes,
    setups,
)
from mistakes.catalogue import CASES

__all__ = [
    "CASES",
    "accumulation",
    "gradients",
    "healthy_language",
    "healthy_objectives",
    "healthy_recipes",
    "information_flow",
    "labels",
    "loss_inputs",
    "modes",
    "setups",
]
