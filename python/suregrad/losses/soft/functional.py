"""The soft-target functions that users call. torch.compile traces them down to one operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad._core import argument_checks
from suregrad.backends.audit import audited
from suregrad.backends.interface import Head
from suregrad.backends.soft import KINDS
from suregrad.distributed import world
from suregrad.losses import arguments, checks
from suregrad.losses.soft import operator
from suregrad.losses.soft.signatures import SoftOutputs, SoftTarget


class TopLogprobs(NamedTuple):
    """Each is ``[..., k]``, with the likeliest entry first."""

    logprobs: Tensor
    ids: Tensor


def refuse_sharded(what: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and world.is_dtensor(tensor):
            raise NotImplementedError(
                f"{name} is a DTensor, but {what} takes each row of the logits whole, so it has no "
                f"vocabulary-parallel form. Pass {name}.full_tensor()."
            )


def _head(what: str, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Head:
    refuse_sharded(what, input=input, linear_weight=weight, linear_bias=bias)
    checks.check_head(input, weight, bias)
    round_to = checks.autocast_dtype(input, weight, bias)
    return arguments.head(input, weight, bias, None, round_to, **options)


def _like_head(head: Head, input: Tensor, tensor: Tensor | None) -> Tensor | None:
    """A [..., x] tensor, flattened if the head's input had too many dimensions and was."""
    return tensor if tensor is None or head.input.ndim == input.ndim else tensor.flatten(0, -2)


def _with(head: Head, input: Tensor, token_scale: Tensor | None, temperature: float = 1.0) -> Head:
    """As `head._replace`, which torch 2.4 cannot trace."""
    weights = head.linear_weight, head.linear_bias, head.class_weight
    scale, softcap = head.logit_scale / temperature, head.softcap / temperature
    options = head.round_to, head.memory_budget, head.backend
    return Head(input, *weights, token_scale, scale, softcap, *options)


def statistics_of_ids(
    input: Tensor,
    linear_weight: Tensor,
    ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    **head_options: Any,
) -> SoftOutputs:
    """`token_logprobs`, with each position's entropy, mean logit and sum of squares besides."""
    head = _head("token_logprobs", input, linear_weight, linear_bias, **head_options)
    checks.check_ids(ids, input)
    ignored = checks.ignore_index(ignore_index)
    return operator.compute(
        head, SoftTarget(ids=_like_head(head, input, ids), ignore_index=ignored)
    )


def token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The log-probabilities of K given entries at each position.

    Args:
        ids: ``[..., K]``, of any integer dtype. They may repeat. A position whose ids are all
            ``ignore_index`` is never read. The other arguments are those of `linear_cross_entropy`.

    Returns:
        A differentiable tensor of the shape of ``ids``, with 0 where an id is ignored.

    Raises:
        IndexError: An id is outside the vocabulary.
    """
    return statistics_of_ids(
        input,
        linear_weight,
        ids,
        linear_bias=linear_bias,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        memory_budget=memory_budget,
        backend=backend,
    ).logprobs.view(ids.shape)


def top_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> TopLogprobs:
    """The `k` likeliest entries of each position, and their differentiable log-probabilities.

    Equal logits come in any order. The other arguments are those of `linear_cross_entropy`.
    """
    options = {"softcap": softcap, "memory_budget": memory_budget, "backend": backend}
    head = _head(
        "top_logprobs", input, linear_weight, linear_bias, logit_scale=logit_scale, **options
    )
    count, vocab = argument_checks.integer("k", k, 1, "an integer, 1 or more"), len(linear_weight)
    if count > vocab:
        raise ValueError(f"k is {k}, but the vocabulary has {vocab} entries. Ask for no more.")
    found, shape = operator.compute(head, SoftTarget(top_k=count)), (*input.shape[:-1], count)
    return TopLogprobs(found.logprobs.view(shape), found.ids.view(shape))


@audited
def cross_entropy_of_probabilities(
    head: Head,
    probabilities: Tensor,
    *,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    z_loss: float = 0.0,
) -> Tensor:
    """`probabilities` is [..., vocab]. The other arguments are `linear_cross_entropy`'s."""
    checks.check_reduction(reduction)
    checks.check_no_ignore_index(ignore_index)
    positions = probabilities[..., 0]
    if token_weight is not None:
        checks.check_token_weight(token_weight, positions)
    if shift := checks.shift(shift, positions):
        if head.input.ndim != probabilities.ndim:
            raise ValueError(f"shift is {shift}, but input has too many dimensions. Flatten some.")
        scored = max(positions.shape[-1] - shift, 0)
        scales = head.token_scale
        if scales is not None:
            scales = scales.view(positions.shape)[..., :scored].reshape(-1)
        head = _with(head, head.input[..., :scored, :], scales)
        probabilities = probabilities[..., shift:, :]
        token_weight = None if token_weight is None else token_weight[..., shift:]
    shape = probabilities.shape[:-1]
    if token_weight is not None:
        token_weight = token_weight.reshape(head.input.shape[:-1])
    target = SoftTarget(
        checks.within_dimension_limit(probabilities),
        label_smoothing=checks.label_smoothing(label_smoothing),
        z_loss=checks.z_loss(z_loss),
    )
    given = checks.divisor_tensor(divisor, reduction)
    loss = operator.compute(head, target, None, token_weight, given, reduction).loss
    if reduction != "none":
        return loss
    return (
        F.pad(loss.view(shape), (0, positions.shape[-1] - shape[-1])) if shift else loss.view(shape)
    )


def _check_teacher(input: Tensor, weight: Tensor, teacher_input: Any, teacher_weight: Any) -> None:
    if len(teacher_weight) != len(weight):
        raise ValueError(
            f"teacher_weight has a vocabulary of {len(teacher_weight)} entries, but linear_weight "
            f"has {len(weight)}. Both must use one tokenizer. If one head is only padded, slice "
            f"it: weight[:{min(len(weight), len(teacher_weight))}]."
        )
    if teacher_input.shape[:-1] != input.shape[:-1]:
        raise ValueError(
            f"teacher_input has shape {tuple(teacher_input.shape)}, but must have input's leading "
            f"dimensions, {tuple(input.shape[:-1])}. Run both models on the same tokens."
        )
    argument_checks.check_tensor("teacher_input", teacher_input, input.device)
    if (teacher_input.dtype == torch.float64) != (input.dtype == torch.float64):
        raise TypeError(
            f"teacher_input has dtype {teacher_input.dtype}, but input has {input.dtype}. Make "
            "both float64, or neither."
        )


def divergence_and_entropy(
    student: tuple[Tensor, Tensor, Tensor | None],
    teacher: tuple[Tensor, Tensor, Tensor | None],
    *,
    kind: str,
    beta: float,
    temperature: float,
    mask: Tensor | None,
    reduction: str,
    divisor: float | Tensor | None = None,
    teacher_logit_scale: float | Tensor = 1.0,
    teacher_softcap: float | None = None,
    **head_options: Any,
) -> SoftOutputs:
    """`linear_divergence`, with the student's entropy besides."""
    rule = "a finite number above 0. For a sharp distribution, use a small one such as 0.1"
    temperature = argument_checks.number("temperature", temperature, 1e-10, 1e10, rule)
    head = _head("linear_divergence", *student, **head_options)
    names = "teacher_input", "teacher_weight", "teacher_bias"
    refuse_sharded("linear_divergence", teacher_input=teacher[0], teacher_weight=teacher[1])
    checks.check_head(*teacher, names)
    round_to = checks.autocast_dtype(*teacher, names)
    _check_teacher(student[0], student[1], teacher[0], teacher[1])
    if kind not in KINDS:
        raise ValueError(f'kind is {kind!r}, but must be "kl", "reverse_kl" or "jsd".')
    if kind == "jsd":
        rule = 'a number between 0 and 1. For the two ends, use kind="kl" and kind="reverse_kl"'
        beta = argument_checks.number("beta", beta, 1e-12, 1 - 1e-12, rule)
    checks.check_reduction(reduction)
    if mask is not None:
        checks.check_mask(mask, student[0])
        mask = mask.reshape(head.input.shape[:-1])
    token_scale, scale = checks.scales(teacher_logit_scale, teacher[0], "teacher_logit_scale")
    # softcap * tanh(z / softcap) / T is the same function of z / T, with a softcap of softcap / T.
    head = _with(head, head.input, head.token_scale, temperature)
    target = SoftTarget(
        teacher_input=checks.within_dimension_limit(teacher[0].detach()),
        teacher_weight=teacher[1].detach(),
        teacher_bias=None if teacher[2] is None else teacher[2].detach(),
        teacher_token_scale=token_scale,
        teacher_logit_scale=scale / temperature,
        teacher_softcap=checks.softcap(teacher_softcap, "teacher_softcap") / temperature,
        teacher_round_to=round_to,
        kind=kind,
        beta=beta if kind == "jsd" else 0.5,
    )
    given = checks.divisor_tensor(divisor, reduction)
    return operator.compute(head, target, mask, None, given, reduction)


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    linear_bias: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float | Tensor = 1.0,
    teacher_softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """A distillation loss between a student's head and a teacher's, which gets no gradient.

    With s and t for the student's and the teacher's ``softmax(z / temperature)``, a position's loss
    is one of these. It is not multiplied by the temperature squared.

    - ``"kl"``: KL(t || s).
    - ``"reverse_kl"``: KL(s || t).
    - ``"jsd"``: beta * KL(t || m) + (1 - beta) * KL(s || m), with m = beta * t + (1 - beta) * s.

    Args:
        input, linear_weight: The student's hidden states, ``[..., D]``, and head, ``[V, D]``.
        teacher_input, teacher_weight: The teacher's. Its D and its dtype may differ.
        mask: ``[...]`` of bool, true where a position counts. The others are never read.
        reduction: ``"mean"``, over the positions that count, ``"sum"`` or ``"none"``.
        teacher_bias, teacher_logit_scale, teacher_softcap: As the student's three, which are those
            of `linear_cross_entropy`. So are the remaining arguments.

    Returns:
        The loss, in float32 (float64 for float64 inputs).
    """
    loss = divergence_and_entropy(
        (input, linear_weight, linear_bias),
        (teacher_input, teacher_weight, teacher_bias),
        kind=kind,
        beta=beta,
        temperature=temperature,
        mask=mask,
        reduction=reduction,
        divisor=divisor,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        memory_budget=memory_budget,
        backend=backend,
    ).loss
    return loss.view(input.shape[:-1]) if reduction == "none" else loss
