"""A small problem whose float64 answers are stored, and the code that puts it to a backend.

Its operands are exact in every supported dtype, so one set of answers serves them all.
`SUREGRAD_REWRITE_ANSWERS=1 pytest -k stored_answers` writes them anew.
"""

import json
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from suregrad.losses import schedule

# Enough live tokens for 16-bit gradient products, and more than one vector of them.
TOKENS, HIDDEN, VOCAB = 38, 5, 9
ANSWERS = resources.files("suregrad.losses") / "known_answers.json"
# Tried once with none of these, and once with all.
HEAD_OPTIONS = {"logit_scale": 0.5, "softcap": 4.0}
LOSS_OPTIONS = {"label_smoothing": 0.125, "z_loss": 0.0625}


def _pattern(count: int, step: int) -> list[float]:
    """Eighths from -11/8 to 11/8 in a scrambled order, which leaves random generators alone."""
    return [((step * index * index + index) % 23 - 11) / 8 for index in range(count)]


def floats(step: int, dtype: torch.dtype, *shape: int) -> Tensor:
    values = _pattern(torch.Size(shape).numel(), step)
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)


def make_problem(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    labels = [-100 if token % 13 == 6 else token * 4 % VOCAB for token in range(TOKENS)]
    problem = {
        "input": floats(3, dtype, TOKENS, HIDDEN),
        "linear_weight": floats(5, dtype, VOCAB, HIDDEN),
        "linear_bias": floats(7, dtype, VOCAB),
        "weight": floats(2, dtype, VOCAB) + 2,
        "token_weight": floats(4, dtype, TOKENS) + 2,
        "upstream": floats(6, dtype, TOKENS),
        "logits": floats(8, dtype, TOKENS, VOCAB),
        "target": torch.tensor(labels, device="cpu"),
    }
    return {name: tensor.to(device) for name, tensor in problem.items()}


def stored() -> dict[str, list[float]]:
    answers: dict[str, list[float]] = json.loads(ANSWERS.read_text(encoding="utf-8"))
    return answers


def _named(function: str, tensors: Any) -> dict[str, Tensor]:
    names = ("input", "linear_weight", "linear_bias")
    pairs = zip(names, tensors, strict=True)
    return {f"{function}: gradient of {name}": tensor for name, tensor in pairs if tensor.numel()}


def solve(
    problem: dict[str, Tensor], round_to: torch.dtype | None, backend: str
) -> dict[str, Tensor]:
    """Runs the operators themselves, and not autograd, which is switched off inside an operator."""
    operator = torch.ops.suregrad
    operands = problem["input"], problem["linear_weight"], problem["linear_bias"]
    target, upstream, every = problem["target"], problem["upstream"], [True] * 3
    plain = (None, 1.0, 0.0, round_to, 1 << 20, backend)
    results = {}

    head = (*operands, problem["weight"], *HEAD_OPTIONS.values(), *plain[3:])
    options = (target, problem["token_weight"], None, "mean", -100, 0, *LOSS_OPTIONS.values())
    loss, *_, input, weight, bias = operator.loss(*head, *options, every, schedule.EARLY)
    results["mean loss"] = loss
    results.update(_named("mean loss", (input, weight, bias)))

    options = (target, None, None, "none", -100, 0, 0.0, 0.0)
    for name, head, needs in (
        ("linear_cross_entropy", (*operands, *plain), every),
        (
            "cross_entropy",
            (problem["logits"], None, None, None, 1.0, 0.0, None, *plain[4:]),
            [True, False, False],
        ),
    ):
        losses, *state = operator.loss(*head, *options, needs, schedule.KEEP)
        results[f"{name}: losses"] = losses
        gradients = operator.gradients(*head, needs, *state[:3], upstream, None, None, None, None)
        results.update(_named(name, gradients))

    frozen = operator.loss(*operands, *plain, *options, [True, False, False], schedule.EARLY)
    results.update(_named("frozen head", frozen[-3:]))

    _, entropy, logsumexp, argmax, *state, _ = operator.token_stats(
        *operands, *plain, target, -100, 0, True, False
    )
    results.update({"entropy": entropy, "logsumexp": logsumexp, "argmax": argmax})
    coefficients = (None, None, upstream, None, upstream)
    results.update(
        _named("token_stats", operator.gradients(*operands, *plain, every, *state, *coefficients))
    )
    return results
