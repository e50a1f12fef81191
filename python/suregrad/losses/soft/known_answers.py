"""Small problems of each kind of soft target, for the first-use check of a backend."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad.backends.first_use import Answer, fixed_values
from suregrad.backends.interface import Head
from suregrad.backends.soft import KINDS
from suregrad.losses.soft.float64 import Float64Rows, Float64Target, capped
from suregrad.losses.soft.signatures import (
    SoftGradientOptions,
    SoftOptions,
    SoftOutputs,
    SoftTarget,
)

# Enough tokens and entries for 16-bit products.
_TOKENS, _HIDDEN, _VOCAB, _TEACHER_HIDDEN = 34, 5, 263, 3
_SCALE, _SOFTCAP, _BETA = 0.5, 4.0, 0.25


def _exact(tensor: Tensor) -> Any:
    return tensor.cpu().double().numpy()


def _targets(
    device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> Iterator[tuple[str, SoftTarget, Float64Target]]:
    ids = np.arange(3 * _TOKENS).reshape(_TOKENS, 3) * 7 % _VOCAB
    given = torch.tensor(ids, device=device)
    yield "log-probabilities", SoftTarget(ids=given), Float64Target(ids=ids)
    shares = fixed_values(9, dtype, _VOCAB).abs().expand(_TOKENS, -1) / 128
    yield (
        "probabilities",
        SoftTarget(shares.to(device)),
        Float64Target(probabilities=_exact(shares)),
    )
    hidden = fixed_values(4, dtype, _TOKENS, _TEACHER_HIDDEN)
    weight = fixed_values(6, dtype, _VOCAB, _TEACHER_HIDDEN)
    teacher = SoftTarget(
        None, None, hidden.to(device), weight.to(device), teacher_round_to=round_to
    )
    exact = Float64Target(teacher=_exact(hidden) @ _exact(weight).T, beta=_BETA)
    for kind in KINDS:
        yield kind, teacher._replace(kind=kind, beta=_BETA), exact._replace(kind=kind)


def questions(
    backend: str, device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> Iterator[Answer]:
    """It calls the operators' backward by hand, because autograd is off inside an operator."""
    hidden, weight = (
        fixed_values(3, dtype, _TOKENS, _HIDDEN),
        fixed_values(5, dtype, _VOCAB, _HIDDEN),
    )
    operands = hidden.to(device), weight.to(device), None
    head = Head(*operands, None, None, _SCALE, _SOFTCAP, round_to, 16 << 20, backend)
    z, slope = capped(_SCALE * _exact(hidden) @ _exact(weight).T, _SOFTCAP)
    upstream, needs = fixed_values(7, dtype, _TOKENS, 3) + 2, [True, True, False, False]
    of_token, of_ids = upstream[:, 0].to(device), upstream.to(device)

    for name, target, exact_target in _targets(device, dtype, round_to):
        options = SoftOptions(None, None, None, "none", needs, False)
        found = SoftOutputs(*torch.ops.suregrad.soft(*head, *target, *options))
        exact, has_ids = Float64Rows(z, exact_target), target.ids is not None
        for field in ("logprobs", "entropy", "log_sum_squares") if has_ids else ("loss",):
            yield f"{name}: {field}", getattr(found, field), getattr(exact, field).ravel().tolist()

        given = (None, of_token, of_ids) if has_ids else (of_token, None, None)
        state = found.labels, found.saved_plan, found.saved
        backward = SoftGradientOptions(needs, *state, *given)
        of_input, of_weight, *_ = torch.ops.suregrad.soft_gradients(*head, *target, *backward)
        of_z = exact.gradient(*(0 if x is None else _exact(x) for x in given)) * slope * _SCALE
        yield f"{name}: gradient of input", of_input, (of_z @ _exact(weight)).ravel().tolist()
        yield f"{name}: gradient of weight", of_weight, (of_z.T @ _exact(hidden)).ravel().tolist()
