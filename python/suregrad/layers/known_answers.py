"""The layers' first-use check: each native kernel beside the float64 reference."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from suregrad._core import torch_private
from suregrad.backends import first_use, library
from suregrad.layers import operators

_CPU = torch.device("cpu")


def _calls(dtype: torch.dtype, round_to: torch.dtype | None) -> Iterator[tuple[Any, Any]]:
    def values(step: int, *shape: int) -> torch.Tensor:
        return first_use.fixed_values(step, dtype, *shape)

    x, gate, row = values(2, 70, 19), values(3, 70, 19), values(4, 19)
    terms = [x / 4, values(5, 3, 70).t()], [values(6, 19, 19).t(), values(7, 3, 19)]
    yield operators.multiply, (*terms, row, round_to, dtype, 0.5)
    for name in operators.ACTIVATIONS:
        yield operators.activate, (*terms, row, round_to, dtype, name, gate, True)
        yield operators.activation_gradients, (*terms, round_to, name, gate, x, True)
    yield operators.norm, (x, row, row, 0.1, 1.0, True, dtype)
    yield operators.norm_gradients, (x, row, row, 0.1, 1.0, True, gate, [True] * 3)
    heads = [values(step, 1, 2, 18, 6) for step in (2, 3, 5, 7)]
    yield operators.rotate, (*heads[:3], False, False, dtype)
    yield (
        operators.attention,
        (call := operators.Attention(heads[0], heads[1], heads[2], None, 0.5, True)),
    )
    results = operators.attention.run(call, library.REFERENCE)
    yield operators.attention_gradients, (*call, *results, heads[3])


def _questions(
    backend: str, device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> list[first_use.Answer]:
    answers = []
    with torch_private.unobserved():
        for operator, flat in _calls(dtype, round_to):
            call = operator.inputs(*flat)
            pairs = zip(operator.run(call), operator.run(call, library.REFERENCE), strict=True)
            for number, (found, exact) in enumerate(pairs):
                answers.append(
                    (f"{operator.name}: result {number}", found, exact.flatten().tolist())
                )
    return answers


def ensure(dtype: torch.dtype, round_to: torch.dtype | None = None) -> None:
    """Raises BackendError unless the kernels are right on this CPU."""
    with torch_private.modes_off() if torch_private.has_modes() else contextlib.nullcontext():
        first_use.ensure("native", _CPU, dtype, round_to, _questions)
