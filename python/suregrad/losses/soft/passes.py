"""Runs a backend's passes for soft targets as the planner says."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad import backends
from suregrad._core import memory, saving
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.backends.interface import Head
from suregrad.backends.planner import job as jobs
from suregrad.backends.planner import soft as planner
from suregrad.backends.planner.schedule import IN_BACKWARD, IN_FORWARD
from suregrad.backends.portable.head import has_offset
from suregrad.backends.portable.soft.agreement import nearly_agree
from suregrad.backends.soft import SoftCoefficients, SoftGradients, SoftProblem, SoftStats
from suregrad.losses import budgets, passes
from suregrad.losses.soft.signatures import TARGET_TENSORS, SoftTarget, teacher_of


class Facts(NamedTuple):
    """What forward read from the device, and the budget that it used. Backward must agree."""

    live: int | None
    has_offset: bool
    nearly_agree: bool
    budget: int
    fingerprints: Sequence[int] = ()  # of `Call.tensors`

    def packed(self) -> Tensor:
        live = -1 if self.live is None else self.live
        numbers = [live, self.has_offset, self.nearly_agree, self.budget, *self.fingerprints]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    @staticmethod
    def unpacked(packed: Tensor) -> "Facts":
        live, offset, agree, budget, *fingerprints = packed.tolist()
        return Facts(None if live < 0 else live, bool(offset), bool(agree), budget, fingerprints)


class Call(NamedTuple):
    head: Head
    target: SoftTarget  # its ids are checked, and -1 where ignored
    request: passes.Request  # its `needs` has a fourth item, for the probabilities

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        """What backward reads of the caller's. The ids are forward's own copy."""
        names = (name for name in SoftTarget._fields[:TARGET_TENSORS] if name != "ids")
        return passes.tensors_of(self.head) | {name: getattr(self.target, name) for name in names}

    def job(self, facts: Facts) -> planner.SoftJob:
        def of(head: Head) -> jobs.Job:
            job = passes.job_of(head, self.request, facts.budget)
            return job._replace(live=facts.live, has_offset=facts.has_offset)

        teacher, needs = teacher_of(self.head, self.target), self.request.needs
        return planner.SoftJob(of(self.head), teacher and of(teacher), needs[3], facts.nearly_agree)

    def job_from_shapes(self, budget: int) -> planner.SoftJob:
        return self.job(Facts(None, True, False, budget))

    def problem(self, labels: Tensor, live: int | None, plan: planner.SoftPlan) -> SoftProblem:
        target, ids = self.target, self.target.ids
        return SoftProblem(
            self.head,
            labels,
            live,
            plan,
            None if ids is None else ids.reshape(len(labels), ids.shape[-1]).contiguous(),
            target.probabilities,
            target.label_smoothing,
            target.z_loss,
            teacher_of(self.head, target),
            target.kind,
            target.beta,
        )


def questions_for_the_device(call: Call, labels: Tensor) -> tuple[dict[str, Tensor], Facts]:
    """0-d flags that a tiled backend's plan depends on, and what to assume if they go unread."""
    head, teacher = call.head, teacher_of(call.head, call.target)
    assumed = Facts(None, True, False, budgets.usable(head))
    job, device = call.job(assumed).student, head.input.device
    asks: dict[str, Tensor] = {}
    if not jobs.is_tiled(job) or head.linear_weight is None or not len(labels):
        return asks, assumed
    can_widen = devices.has_float64(device) and head.input.dtype != torch.float64
    if devices.is_capturing(device):
        might_matter = teacher is not None and job.precision == torch.float32
        return asks, assumed._replace(nearly_agree=might_matter and can_widen)
    if job.needs_input and job.multiplies_16_bits:
        asks["has_offset"] = has_offset(head.linear_weight)
    if teacher is not None and can_widen:
        asks["nearly_agree"] = nearly_agree(head, teacher, labels)
    return asks, assumed


def new_gradients(call: Call, *, in_forward: bool = False) -> SoftGradients:
    """Forward's have yet to be multiplied by the upstream gradient, so they are not 16-bit.

    None is wider than the loss. Autograd widens the gradient of float64 probabilities.
    """
    operands, wide = (*call.head.operands, call.target.probabilities), call.head.result_dtype
    return SoftGradients._make(
        passes.new_gradient(x, wide if in_forward or x.itemsize > 2 else x.dtype)
        if needed and x is not None
        else None
        for x, needed in zip(operands, call.request.needs, strict=True)
    )


class Forward(NamedTuple):
    stats: SoftStats
    state: passes.State
    gradients: Sequence[Tensor | None]  # of the head's operands, if forward has computed them


def new_stats(call: Call, labels: Tensor) -> SoftStats:
    ids = call.target.ids
    count = 0 if ids is None else ids.shape[-1]
    return SoftStats.new(labels, passes.stats_dtype(call.head), count, call.target.top_k)


@audited
def forward(call: Call, labels: Tensor, facts: Facts, factor: Tensor) -> Forward:
    """`factor` is each token's share of the loss, for gradients that forward computes."""
    head, backend = call.head, backends.SOFT_BACKENDS[call.head.backend]
    facts = facts._replace(fingerprints=saving.fingerprints(call.tensors, any(call.request.needs)))

    def attempt(budget: int) -> Forward:
        used = facts._replace(budget=budget)
        # Compiled code has fixed the outputs' shapes for the first budget, so those must stay.
        shaping = call.job_from_shapes(budgets.asked(head) if call.request.compiled else budget)
        schedule, stats = planner.choose_schedule(shaping), new_stats(call, labels)
        saved, out = None, SoftGradients(None, None, None, None)
        if schedule == IN_BACKWARD:
            saved = memory.scratch(*planner.saved_layout(shaping), head.input.device)
        plan = planner.plan(call.job(used), schedule, 0 if saved is None else len(saved))
        problem = call.problem(labels, facts.live, plan)
        if schedule == IN_FORWARD:
            out = new_gradients(call, in_forward=True)
            backend.forward_backward(problem, stats, SoftCoefficients(loss=factor), out)
        else:
            backend.forward(problem, stats, saved)
        return Forward(stats, passes.State(labels, used.packed(), saved), out[:3])

    least = planner.least_budget(call.job(facts))
    budget = facts.budget if head.memory_budget is not None else max(facts.budget, least)
    return budgets.within_memory(head, budget, least, attempt)


def fake_forward(call: Call) -> Forward:
    """Empty tensors of the shapes that `forward` gives, for the compiler."""
    like, job = call.head.input, call.job_from_shapes(budgets.asked(call.head))
    schedule, saved = planner.choose_schedule(job), None
    if schedule == IN_BACKWARD:
        length, dtype = planner.saved_layout(job)
        saved = like.new_empty(length, dtype=dtype)
    gradients = new_gradients(call, in_forward=True)[:3] if schedule == IN_FORWARD else [None] * 3
    labels = like.new_empty(call.request.tokens, dtype=torch.int64)
    length = len(Facts._fields) - 1 + len(call.tensors)
    saved_plan = torch.empty(length, dtype=torch.int64, device="cpu")
    return Forward(new_stats(call, labels), passes.State(labels, saved_plan, saved), gradients)


def backward(call: Call, state: passes.State, given: SoftCoefficients) -> SoftGradients:
    """Without saved state, as after gradients that forward computed, it runs forward again."""
    facts = Facts.unpacked(state.saved_plan)
    saving.check_unchanged(call.tensors, facts.fingerprints)
    return _backward(call, state, given, facts._replace(fingerprints=()))


@audited
def _backward(
    call: Call, state: passes.State, given: SoftCoefficients, facts: Facts
) -> SoftGradients:
    backend = backends.SOFT_BACKENDS[call.head.backend]

    def attempt(budget: int) -> SoftGradients:
        job, saved = call.job(facts._replace(budget=budget)), state.saved
        if saved is None:
            saved = memory.scratch(*planner.saved_layout(job), call.head.input.device)
            problem = call.problem(
                state.labels, facts.live, planner.plan(job, IN_BACKWARD, len(saved))
            )
            backend.forward(problem, new_stats(call, state.labels), saved)
        plan, out = planner.plan(job, IN_BACKWARD, len(saved), backward=True), new_gradients(call)
        backend.backward(call.problem(state.labels, facts.live, plan), saved, given, out)
        return out

    least = planner.least_budget(call.job(facts))
    return budgets.within_memory(call.head, facts.budget, least, attempt)
