"""Runs a backend's forward and backward passes as the planner says. Every operator comes here."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad import backends
from suregrad._core import memory, saving, storage, torch_private
from suregrad._core.argument_checks import check_limit
from suregrad.backends import devices, first_use, planner
from suregrad.backends.audit import audited
from suregrad.backends.interface import Coefficients, Gradients, Head, Problem, Stats, Wanted
from suregrad.backends.planner import Job, Plan, Tiling
from suregrad.backends.planner import job as jobs
from suregrad.backends.planner import schedule as schedules
from suregrad.backends.planner.tiling import is_centred, least_budget
from suregrad.backends.portable.head import has_offset
from suregrad.losses import budgets, known_answers
from suregrad.losses.labels import CheckedLabels, LabelScan

_NO_GRADIENTS = Gradients(None, None, None)
_TENSOR_NAMES = "input", "linear_weight", "linear_bias", "weight", "logit_scale"


class Request(NamedTuple):
    """What an operator asks of the backend, besides its head."""

    tokens: int
    needs: Sequence[bool]  # whether the input, the weight and the bias want a gradient
    upstream: str  # these two are explained in planner.job
    needs_logits: str
    compiled: bool = False  # the shapes of the outputs were fixed before the call


class State(NamedTuple):
    """What forward leaves for backward."""

    labels: Tensor  # [tokens], with -1 where ignored
    saved_plan: Tensor  # a packed SavedPlan. It is on the host, so that backward never waits.
    saved: Tensor | None  # flat: the backend's statistics, and the logits or exponentials it kept


class SavedPlan(NamedTuple):
    """What forward read from the device and planned. Backward must follow the same plan."""

    live: int | None
    has_offset: bool
    budget: int
    fingerprints: Sequence[int]  # of `tensors_of` the head
    tiling: Tiling | None

    def numbers(self) -> list[int]:
        tiling = self.tiling or [-1] * len(Tiling._fields)
        live = -1 if self.live is None else self.live
        return [live, self.has_offset, self.budget, *self.fingerprints, *tiling]

    def packed(self) -> Tensor:
        return torch.tensor(self.numbers(), dtype=torch.int64, device="cpu")

    @staticmethod
    def unpacked(packed: Tensor) -> "SavedPlan":
        live, offset, budget, *rest = packed.tolist()
        fingerprints, sizes = rest[: len(_TENSOR_NAMES)], rest[len(_TENSOR_NAMES) :]
        tiling = None if sizes[0] < 0 else Tiling(*sizes)
        return SavedPlan(None if live < 0 else live, bool(offset), budget, fingerprints, tiling)


_PACKED_LENGTH = len(SavedPlan(None, False, 0, [0] * len(_TENSOR_NAMES), None).numbers())


class Forward(NamedTuple):
    stats: Stats
    state: State
    gradients: Gradients  # if forward computed them, for an upstream gradient of 1


def tensors_of(head: Head) -> dict[str, Tensor | None]:
    """A head's first fields, by the names of the arguments that they came from."""
    return dict(zip(_TENSOR_NAMES, head, strict=False))  # type: ignore[arg-type]


def check_limits(head: Head) -> None:
    """Compiled code has skipped these among the checks on the arguments."""
    check_limit("The number of tokens", head.input.shape[:-1].numel())
    if head.linear_weight is None:
        check_limit("The number of classes", head.vocab)
    else:
        check_limit("The vocabulary's size", head.vocab)
        check_limit("The hidden size", head.input.shape[-1])


def started(head: Head, **others: Tensor | None) -> Head:
    """Checks the sizes and all tensors' storage, and returns the head with its backend chosen."""
    check_limits(head)
    storage.check_storage(**tensors_of(head), **others)
    return head._replace(backend=checked_backend(head))


def checked_backend(head: Head) -> str:
    """The name of the backend that runs the call, once it has passed its first-use check."""
    device, dtype = head.input.device, head.input.dtype
    return first_use.settle(head.backend, device, dtype, head.round_to, known_answers.questions)


def stats_dtype(head: Head) -> torch.dtype:
    """That of the backend's statistics and coefficients. "auto" chooses between two that agree."""
    name = "gpu" if head.backend == "auto" else head.backend
    return backends.BACKENDS[name].stats_dtype(head.input.dtype)


def job_of(head: Head, request: Request, budget: int) -> Job:
    device, precision = head.input.device, head.round_to or head.input.dtype
    weight, bias = head.linear_weight, head.linear_bias
    multiplies = weight is not None and backends.multiplies_16_bits(head.backend, device, precision)
    return Job(
        backend=head.backend,
        on_cpu=devices.is_cpu(device),
        tokens=request.tokens,
        hidden=head.input.shape[-1],
        vocab=head.vocab,
        input_dtype=head.input.dtype,
        weight_dtype=None if weight is None else weight.dtype,
        bias_dtype=None if bias is None else bias.dtype,
        precision=precision,
        multiplies_16_bits=multiplies,
        softcap=head.softcap != 0,
        needs_input=request.needs[0],
        needs_weight=request.needs[1],
        needs_bias=request.needs[2],
        upstream=request.upstream,
        needs_logits=request.needs_logits,
        budget=budget,
    )


def schedule_of(head: Head, request: Request) -> str:
    """The schedule that a call would take now."""
    budget = budgets.asked(head) if request.compiled else budgets.usable(head)
    return schedules.choose_schedule(job_of(head, request, budget), compiled=request.compiled)


def _problem(head: Head, labels: Tensor, job: Job, plan: Plan) -> Problem:
    operand_dtype, centred = jobs.operand_dtype(job), is_centred(job)
    return Problem(head, labels, job.live, plan.budget, plan.tiling, operand_dtype, centred)


def new_gradient(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised buffer, laid out like its operand so that autograd need not copy."""
    if torch_private.is_fake(operand):
        return torch.empty_like(operand, dtype=dtype)
    return memory.gradient_like(operand, dtype)


def new_gradients(head: Head, needs: Sequence[bool], in_forward: Job | None = None) -> Gradients:
    """With `in_forward` they are for that job's forward, and may be wider than the operands."""

    def new(operand: Tensor, of_weight: bool) -> Tensor:
        dtype = operand.dtype
        if in_forward is not None:
            dtype = schedules.forward_gradient_dtype(in_forward, dtype, of_weight=of_weight)
        return new_gradient(operand, dtype)

    each = zip(head.operands, needs, (False, True, False), strict=True)
    return Gradients(*(new(x, w) if needed and x is not None else None for x, needed, w in each))


# ---- Forward -------------------------------------------------------------------------------------


def read_labels(
    head: Head, request: Request, scan: LabelScan, live: int | None
) -> tuple[CheckedLabels, Job]:
    """Checks the labels, and tells the planner how many are live and whether to centre the head.

    This is the call's one wait for the device. There is none if the caller has counted `live`.
    """
    job = job_of(head, request, budgets.usable(head))
    if live is not None:
        return scan.checked(live), job._replace(live=live)
    asks = {}
    may_skip_centring = jobs.is_tiled(job) and job.needs_input and job.multiplies_16_bits
    if may_skip_centring and not devices.is_capturing(head.input.device):
        assert head.linear_weight is not None
        asks["has_offset"] = has_offset(head.linear_weight)
    tokens, answers = scan.read(asks)
    return tokens, job._replace(live=tokens.live, has_offset=bool(answers.get("has_offset", True)))


@audited
def forward(
    head: Head,
    request: Request,
    job: Job,
    labels: Tensor,
    wanted: Wanted,
    coefficients: Coefficients,
) -> Forward:
    """`job` is from `read_labels`. The coefficients are for gradients that forward computes."""
    backend, first = backends.BACKENDS[head.backend], job._replace(budget=budgets.asked(head))
    fingerprints = saving.fingerprints(tensors_of(head), any(request.needs))

    def attempt(budget: int) -> Forward:
        current = job._replace(budget=budget)
        # Compiled code has fixed the outputs' shapes for the first budget, so those must stay.
        shaping = first if request.compiled else current
        schedule = schedules.choose_schedule(shaping, compiled=request.compiled)
        plan = planner.plan(current, schedule)
        problem = _problem(head, labels, current, plan)
        saved, gradients = None, _NO_GRADIENTS
        if schedule == schedules.IN_FORWARD:
            gradients = new_gradients(head, request.needs, current)
            stats = backend.forward_backward(problem, wanted, coefficients, gradients)
        else:
            if schedule == schedules.IN_BACKWARD:
                saved = memory.scratch(*schedules.saved_layout(shaping), head.input.device)
                _check_room_for_gradients(head, request, shaping)
            stats = backend.forward(problem, wanted, saved)
        saved_plan = SavedPlan(job.live, job.has_offset, budget, fingerprints, plan.tiling)
        return Forward(stats, State(labels, saved_plan.packed(), saved), gradients)

    least = least_budget(job)
    if request.compiled and schedule_of(head, request) == schedules.IN_FORWARD:
        least += schedules.forward_gradient_bytes(job)
    budget = job.budget if head.memory_budget is not None else max(job.budget, least)
    return budgets.within_memory(head, budget, least, attempt)


def _check_room_for_gradients(head: Head, request: Request, job: Job) -> None:
    """Allocates the gradients and drops them, so that forward fails while it can keep less."""
    may_keep_less = head.memory_budget is None and not request.compiled
    if may_keep_less and not job.on_cpu and jobs.trains_head(job):
        new_gradients(head, request.needs)


def fake_forward(head: Head, request: Request) -> tuple[State, Gradients]:
    """Empty tensors of the shapes that `forward` gives, for the compiler."""
    job = job_of(head, request, budgets.asked(head))
    schedule = schedules.choose_schedule(job, compiled=request.compiled)
    saved, gradients = None, _NO_GRADIENTS
    if schedule == schedules.IN_FORWARD:
        gradients = new_gradients(head, request.needs, job)
    elif schedule == schedules.IN_BACKWARD:
        length, dtype = schedules.saved_layout(job)
        saved = head.input.new_empty(length, dtype=dtype)
    labels = head.input.new_empty(request.tokens, dtype=torch.int64)
    saved_plan = torch.empty(_PACKED_LENGTH, dtype=torch.int64, device="cpu")
    return State(labels, saved_plan, saved), gradients


# ---- Backward ------------------------------------------------------------------------------------


def backward(
    head: Head, needs: Sequence[bool], state: State, coefficients: Coefficients
) -> Gradients:
    """Without saved state, as after gradients that forward computed, it runs forward again."""
    saved_plan = SavedPlan.unpacked(state.saved_plan)
    saving.check_unchanged(tensors_of(head), saved_plan.fingerprints)
    # Fingerprints differ from call to call, so they are kept out of the audit's kind.
    return _backward(head, needs, state, coefficients, saved_plan._replace(fingerprints=()))


@audited
def _backward(
    head: Head,
    needs: Sequence[bool],
    state: State,
    coefficients: Coefficients,
    saved_plan: SavedPlan,
) -> Gradients:
    backend = backends.BACKENDS[head.backend]
    wanted = Wanted(coefficients.smooth is not None, coefficients.entropy is not None)
    upstream = jobs.KNOWN if state.saved is None else jobs.PER_STATISTIC
    needs_logits = jobs.ALWAYS if any(wanted) else jobs.NEVER
    job = job_of(
        head, Request(state.labels.numel(), needs, upstream, needs_logits), saved_plan.budget
    )
    job = job._replace(live=saved_plan.live, has_offset=saved_plan.has_offset)
    kept = schedules.NOTHING if saved_plan.tiling is None else saved_plan.tiling.kept
    kept_serves = not (any(wanted) and kept in (schedules.EXPONENTIALS, schedules.INPUT_SUMS))

    def attempt(budget: int) -> Gradients:
        current, gradients = job._replace(budget=budget), new_gradients(head, needs)
        if state.saved is None:
            problem = _problem(head, state.labels, current, planner.plan(current))
            backend.forward_backward(problem, wanted, coefficients, gradients)
            return gradients
        if kept_serves and budget == saved_plan.budget:
            plan = Plan(schedules.IN_BACKWARD, budget, saved_plan.tiling, None)
        else:
            plan = planner.plan(current, schedules.IN_BACKWARD, keeps=False)
        problem = _problem(head, state.labels, current, plan)
        backend.backward(problem, state.saved, coefficients, gradients)
        return gradients

    return budgets.within_memory(head, saved_plan.budget, least_budget(job), attempt)
