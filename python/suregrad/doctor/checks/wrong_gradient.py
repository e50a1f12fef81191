"""The gradients are not the slope of the loss. This needs no formula, so it covers any kernel.

Observes:  what a backward pass adds to each parameter's gradient, and the loss as it is played
           back from the tape with the weights moved a little (see replay/slopes.py).
Concludes: `wrong_gradient`, for the parameters whose gradients disagree. The one that forward uses
           last names the module, because a wrong gradient spreads to all that come before.
Excuses:   what is meant to pass no gradient, behind `.detach()` or `torch.no_grad()`; parameters
           behind a Function with a surrogate gradient. It is a warning if a hook, a write to
           `.data` or rounding to 16 bits may be the reason.
"""

import dataclasses
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.distributed import fsdp
from suregrad.doctor import scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.replay.slopes import Slope, SlopeTest
from suregrad.doctor.report import BACKWARD, ERROR, WARNING, Finding, owner_of
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry

# Relative errors: of the whole gradient, to look closer; of some parameters' gradients, to report
# them; and the one that rounding cannot explain.
_EXACT, _TF32, _HALF = (0.02, 0.02, 0.1), (0.05, 0.05, 0.3), (0.1, 0.25, 0.6)
_MOST_PLAYBACKS = {True: 1000, False: 40}  # to find the parameters, by whether the tape is small
_UNSEEN = "their gradient is sparse, or passes through code that is not seen"
_FIX = (
    "Look there for what makes backward differ from forward: a checkpoint that draws other random "
    "numbers the second time (keep preserve_rng_state=True), an extension or a write to .data that "
    "overwrites a tensor which autograd has saved, or a hook that changes gradients."
)


def _tolerances(trace: Trace) -> tuple[float, float, float]:
    if trace.operations.dtypes & {torch.float16, torch.bfloat16}:
        return _HALF
    kinds = [(x, kind) for x in trace.operations.devices for kind in ("matmul", "conv", "rnn")]
    roundoff = max((torch_private.product_roundoff(*each) for each in kinds), default=0.0)
    return _HALF if roundoff > 2.0**-9 else _TF32 if roundoff else _EXACT


def _error(slopes: list[Slope]) -> float:
    """An estimate of the gradient's relative error."""
    return math.sqrt(statistics.fmean((x.measured - 1) ** 2 for x in slopes))


def _first_uses(backward: BackwardPass) -> dict[Tensor, Entry]:
    """The leaves that got a gradient, in the order of their first use."""
    found: dict[Tensor, Entry] = {}
    for entry in backward.entries:
        for leaf in tape.leaves_of([entry]):
            if leaf in backward.gradients and leaf.numel():
                found.setdefault(leaf, entry)
    return found


def _excused(trace: Trace, backward: BackwardPass) -> dict[Tensor, str]:
    """The parameters whose gradient cannot be held to a playback, and why."""
    found = dict.fromkeys(trace.operations.imprecise, "a sum in their gradient lost precision")
    for entry in backward.entries:
        found.update(dict.fromkeys(entry.unrecorded, _UNSEEN))
    done: set[Entry] = set()
    for entry in reversed(backward.entries):
        function = entry.name if entry.is_function else entry.place.function
        is_surrogate = entry.is_surrogate or function in trace.operations.surrogates
        if is_surrogate and entry.has_gradient and entry not in done:
            done.update(behind := [*tape.ancestors(entry.refs), entry])
            why = f"{function or entry.op} may not be meant to give the slope"
            found.update(dict.fromkeys(tape.leaves_of(behind), why))
    return {fsdp.sharded_parameter(leaf): why for leaf, why in found.items()}


def _wrong_among(
    test: SlopeTest, leaves: Sequence[Tensor], tolerance: float, most: int
) -> list[Tensor]:
    """Halves the group, the later half first. When the playbacks run out, a group stays whole."""
    if len(leaves) == 1 or test.playbacks >= most:
        return list(leaves)
    found: list[Tensor] = []
    tries = 4 if most - test.playbacks > 100 else 2  # a direction may happen to miss the error
    for half in (leaves[len(leaves) // 2 :], leaves[: len(leaves) // 2]):
        if found and test.playbacks >= most:
            return [*half, *found]
        try:
            if any(x.exceeds(tolerance) for x in test.measure(half, tolerance, tries)):
                found[:0] = _wrong_among(test, half, tolerance, most)
        except Unverifiable:
            continue
    return found


def _spoiled(entry: Entry, trace: Trace) -> Finding:
    assert entry.spoiled is not None
    message = (
        f"The result of {entry.spoiled.op} changed before {entry.op} read it, although no "
        "operation wrote to it."
    )
    fix = (
        "Look between the two for an extension or NumPy code that writes to a tensor's memory, and "
        "give it a copy. If there is none, the device or its driver is at fault."
    )
    return findings.at(trace, entry, "wrong_gradient", ERROR, message, fix)


class WrongGradient(Check):
    order = 45
    subject = "the loss's slope"

    def __init__(self) -> None:
        self._tests: Counter[Hashable] = Counter()  # by the kind of pass
        self._seeds = itertools.count()  # so that each test takes new directions
        self._verified: set[Tensor] = set()
        self._idle: set[Tensor] = set()  # in a pass with no gradient but zeros, as on one rank
        self._unchecked: dict[Tensor, str] = {}
        self._finding: Finding | None = None

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        backward.wants_gradients = backward.is_due(self._tests) and self._finding is None

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        if not backward.wants_gradients or trace.has_numeric_error:
            return
        summaries = {x: scan.scan(gradient) for x, gradient in backward.gradients.items()}
        if not all(x.finite for x in summaries.values()):
            return  # a GradScaler will try again
        if summaries and all(x.all_zero for x in summaries.values()):
            self._idle.update(map(fsdp.sharded_parameter, summaries))
            return
        self._tests[backward.kind] += 1
        excused, uses = _excused(trace, backward), _first_uses(backward)
        uses = {x: use for x, use in uses.items() if fsdp.sharded_parameter(x) not in excused}
        self._unchecked.update(excused)
        try:
            self._test(trace, backward, uses)
            self._verified.update(map(fsdp.sharded_parameter, uses))
        except Unverifiable as reason:
            self._unchecked.update(dict.fromkeys(map(fsdp.sharded_parameter, uses), str(reason)))

    def _test(self, trace: Trace, backward: BackwardPass, uses: dict[Tensor, Entry]) -> None:
        test = SlopeTest(backward, uses, trace.progress, self._seeds)
        (suspect, tolerance, certain), is_small = _tolerances(trace), backward.is_small
        slopes = test.measure(uses, tolerance, 4 if is_small else 1)
        if not any(slope.exceeds(suspect) for slope in slopes):
            return
        slopes += test.measure(uses, tolerance, 4 if is_small else 2)
        if _error(slopes) <= suspect:
            return
        spoiled = next((x for x in backward.entries if x.spoiled), None)
        if spoiled is None:
            _require_same_loss(test, backward, tolerance)
        most = test.playbacks + _MOST_PLAYBACKS[is_small]
        if wrong := _wrong_among(test, list(uses), tolerance, most):
            slopes = test.measure(wrong, tolerance, 24 if is_small else 4)
        if (error := _error(slopes)) <= tolerance:
            return
        # In 16 bits the loss's own gradient may be mostly rounding, which spoils all the others.
        is_narrow = bool(wrong) and wrong[-1] is not list(uses)[-1]
        is_certain = error >= certain and (is_narrow or tolerance < _HALF[1])
        finding = _finding(trace, backward, wrong or list(uses), uses, error, is_certain)
        if spoiled is not None:
            cause = _spoiled(spoiled, trace)
            cause.message += f" {finding.message}"
            cause.parameters, finding = finding.parameters, cause
        self._finding = finding

    def conclude(self, review: Review) -> None:
        if review.root is not None:
            return
        review.report.findings += [self._finding] if self._finding else []
        review.report.verified["gradient slope"] = len(self._verified & set(review.parameters))
        reasons: dict[str, list[Tensor]] = {}
        for x in review.parameters:
            is_missed = x in self._unchecked or x not in self._idle
            if is_missed and review.has_gradient(x) and not (x in self._verified or self._finding):
                why = self._unchecked.get(x, _UNSEEN)
                reasons.setdefault(why, []).append(x)
        for why, parameters in reasons.items():
            review.leave_unchecked(parameters, f"the loss's slope was not measured: {why}")


def _require_same_loss(test: SlopeTest, backward: BackwardPass, tolerance: float) -> None:
    if not abs(test.loss(None) - backward.value) <= tolerance / 20 * abs(backward.value) + 1e-6:
        raise Unverifiable("forward gives another loss when it is run again")


def _finding(
    trace: Trace,
    backward: BackwardPass,
    wrong: list[Tensor],
    uses: dict[Tensor, Entry],
    error: float,
    certain: bool,
) -> Finding:
    inventory, last = trace.inventory, uses[wrong[-1]]
    wrong = list(map(fsdp.sharded_parameter, wrong))
    names = inventory.names_of(wrong)
    message = (
        f"{counted(len(wrong), 'parameter')}: the gradient is not the slope of the loss. When they "
        f"move a little, the loss's change differs from what it predicts by about {error:.0%}."
    )
    if len(wrong) < len(uses) and (name := inventory.name_of(wrong[-1])):
        message += f" Of these, forward uses {name} last. The trouble starts there or just after."
    place = last.place if len(wrong) < len(uses) else backward.place
    hidden = next((x for x in backward.entries if x.is_hidden_write), None)
    if backward.hook is not None:
        place, certain = backward.hook, False
        message += " A hook ran during backward, and may be meant to change gradients."
    elif hidden is not None:
        place, certain = hidden.place, False
        message += f" {hidden.op} changed a tensor out of autograd's sight."
    elif any(x.may_hide_stops for x in backward.entries):
        certain = False
        message += (
            " A torch.no_grad() inside a reentrant checkpoint or chunked loss looks the same."
        )
    module = owner_of(inventory.names_of(wrong[-1:]) if len(wrong) < len(uses) else names)
    finding = findings.at(
        trace, place, "wrong_gradient", ERROR if certain else WARNING, message, _FIX
    )
    return dataclasses.replace(finding, parameters=names, module=module, phase=BACKWARD)
