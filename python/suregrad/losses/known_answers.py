"""A small problem whose float64 answers are stored, and the code that puts it to a backend.

Its operands are exact in every supported dtype, so one set of answers serves them all.
`SUREGRAD_REWRITE_ANSWERS=1 pytest -k stored_answers` writes them anew.
"""

import json
import math
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from suregrad import backends
from suregrad.backends.first_use import Answer, fixed_values
from suregrad.backends.interface import Coefficients, Head, Wanted
from suregrad.losses.signatures import (
    GradientOptions,
    GradientOutputs,
    LossOptions,
    LossOutputs,
    StatsOptions,
    StatsOutputs,
)

# Enough live tokens for 16-bit gradient products, and more than one vector of them.
TOKENS, HIDDEN, VOCAB = 38, 5, 9
ANSWERS = resources.files("suregrad.losses") / "known_answers.json"
# Most questions put SPACING - 1 entries with a logit of -inf before each real one. The answers stay
# the same, but the vocabulary is then large enough for 16-bit products and for more than one tile.
SPACING = 257
# Tried once with none of these, and once with all.
HEAD_OPTIONS: dict[str, Any] = {"logit_scale": 0.5, "softcap": 4.0}
LOSS_OPTIONS = {"label_smoothing": 0.125, "z_loss": 0.0625}


def make_problem(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    labels = [-100 if token % 13 == 6 else token * 4 % VOCAB for token in range(TOKENS)]
    problem = {
        "input": fixed_values(3, dtype, TOKENS, HIDDEN),
        "linear_weight": fixed_values(5, dtype, VOCAB, HIDDEN),
        "linear_bias": fixed_values(7, dtype, VOCAB),
        "weight": fixed_values(2, dtype, VOCAB) + 2,
        "token_weight": fixed_values(4, dtype, TOKENS) + 2,
        "upstream": fixed_values(6, dtype, TOKENS),
        "logits": fixed_values(8, dtype, TOKENS, VOCAB),
        "target": torch.tensor(labels, device="cpu"),
    }
    return {name: tensor.to(device) for name, tensor in problem.items()}


def stored() -> dict[str, list[float]]:
    answers: dict[str, list[float]] = json.loads(ANSWERS.read_text(encoding="utf-8"))
    return answers


def _spaced(tensor: Tensor, dim: int, fill: float) -> Tensor:
    """Along `dim`, which counts the vocabulary."""
    values = tensor.cpu().movedim(dim, -1)
    spaced = values.new_full((*values.shape, SPACING), fill)
    spaced[..., -1] = values
    return spaced.flatten(-2).movedim(-1, dim).contiguous().to(tensor.device)


def _folded(gradient: Tensor) -> Tensor:
    """Adds the gradients of the added entries, which must be zeros, to those of the real ones."""
    values = gradient.cpu().double()
    if VOCAB * SPACING not in values.shape:
        return values
    dim = values.shape.index(VOCAB * SPACING)
    return torch.unflatten(values, dim, (VOCAB, SPACING)).sum(dim + 1)


def _named(function: str, tensors: Any) -> dict[str, Tensor]:
    names = ("input", "linear_weight", "linear_bias")
    pairs = zip(names, tensors, strict=True)
    return {f"{function}: gradient of {name}": _folded(x) for name, x in pairs if x.numel()}


# The questions call the operators' backward by hand, because the check runs inside an operator,
# where autograd is switched off.
_EVERY, _INPUT_ONLY, _NONE = [True] * 3, [True, False, False], [False] * 3
_BUDGET = 4 << 20


def _loss(head: Head, target: Tensor, needs: list[bool], **changes: Any) -> LossOutputs:
    plain = LossOptions(target, None, None, "none", -100, 0, 0.0, 0.0, needs, False)
    return LossOutputs(*torch.ops.suregrad.loss(*head, *plain._replace(**changes)))


def _gradients(
    head: Head, needs: list[bool], forward: LossOutputs | StatsOutputs, given: Coefficients
) -> GradientOutputs:
    options = GradientOptions(needs, forward.labels, forward.saved_plan, forward.saved, *given)
    return GradientOutputs(*torch.ops.suregrad.gradients(*head, *options))


def _with_every_option(problem: dict[str, Tensor], head: Head) -> dict[str, Tensor]:
    """Nothing is saved, so the gradients come from the pass that does forward and backward."""
    head = head._replace(class_weight=problem["weight"], **HEAD_OPTIONS)
    options = {"token_weight": problem["token_weight"], "reduction": "mean", **LOSS_OPTIONS}
    found = _loss(head, problem["target"], _NONE, **options)
    smoothing = LOSS_OPTIONS["label_smoothing"]
    coefficients = Coefficients(
        nll=found.label_factor * (1 - smoothing),
        smooth=found.factor * (smoothing / VOCAB),
        logsumexp_squared=found.factor * LOSS_OPTIONS["z_loss"],
    )
    gradients = _gradients(head, _EVERY, found, coefficients)
    return {"mean loss": found.loss, **_named("mean loss", gradients)}


def _with_no_option(problem: dict[str, Tensor], head: Head) -> dict[str, Tensor]:
    upstream, labels, results = problem["upstream"], problem["target"].cpu(), {}
    target = torch.where(labels < 0, labels, (labels + 1) * SPACING - 1).to(upstream.device)
    linear = head._replace(
        linear_weight=_spaced(problem["linear_weight"], 0, 1),
        linear_bias=_spaced(problem["linear_bias"], 0, -math.inf),
    )
    logits = _spaced(problem["logits"], 1, -math.inf)
    given = head._replace(input=logits, linear_weight=None, linear_bias=None, round_to=None)

    for name, each, needs in (
        ("linear_cross_entropy", linear, _EVERY),
        ("cross_entropy", given, _INPUT_ONLY),
    ):
        found = _loss(each, target, needs)
        results[f"{name}: losses"] = found.loss
        # Half the upstream gradient and then a factor of 2, so that scale_gradient is checked too.
        gradients = _gradients(each, needs, found, Coefficients(nll=upstream / 2))
        two = upstream.new_full((), 2, dtype=head.result_dtype)
        for gradient in (x.view(len(x), -1) for x in gradients if x.numel()):
            backends.BACKENDS[head.backend].scale_gradient(gradient, two)
        results.update(_named(name, gradients))

    results.update(_named("frozen head", _loss(linear, target, _INPUT_ONLY).gradients))

    wanted = Wanted(entropy=True, argmax=True)
    options = StatsOptions(target, -100, 0, *wanted, _EVERY, False)
    stats = StatsOutputs(*torch.ops.suregrad.token_stats(*linear, *options))
    argmax = stats.argmax.cpu() // SPACING
    results.update(entropy=stats.entropy, logsumexp=stats.logsumexp, argmax=argmax)
    coefficients = Coefficients(logsumexp=upstream, entropy=upstream)
    gradients = _gradients(linear, _EVERY, stats, coefficients)
    return results | _named("token_stats", gradients)


def solve(
    problem: dict[str, Tensor], round_to: torch.dtype | None, backend: str
) -> dict[str, Tensor]:
    operands = problem["input"], problem["linear_weight"], problem["linear_bias"]
    head = Head(*operands, None, None, 1.0, 0.0, round_to, _BUDGET, backend)
    return _with_every_option(problem, head) | _with_no_option(problem, head)


def questions(
    backend: str, device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> Iterator[Answer]:
    results = solve(make_problem(device, dtype), round_to, backend)
    return ((name, results[name], right) for name, right in stored().items())
