"""The optimizer does not hold the parameters that are being trained.

Observes:  the optimizers' groups, the parameters that forward uses, and copies into parameters.
Concludes: `not_in_optimizer`, for parameters that no group holds, groups that hold tensors which
           the model no longer has, and layers that neither the model nor a group holds. A
           Monitor, too, raises if the optimizer holds FSDP's gathered copies of the parameters.
Excuses:   parameters that move anyway, by a hand-written update or from master weights. One that
           only the loss uses, outside the model, is a warning. So are whole layers that are used
           as a fixed function: a backbone under a probe, or the network of a perceptual loss.
"""

from collections.abc import Iterable

from torch import Tensor

from suregrad._core.text import counted
from suregrad.distributed import fsdp
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.dataflow import Dataflow
from suregrad.doctor.checks.shared.review import FREEZE, grouped
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING, Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall, tensors_in

_KIND = "not_in_optimizer"
_ADD = "Add them to a group, or build the optimizer after adding or unfreezing them."
_REBUILD = "Build the optimizer after the last change to the model's layers, dtype or wrapping."
_REGISTER = (
    "Keep layers in an nn.ModuleList or nn.ModuleDict, not in a plain list or dict, and create "
    "them in __init__."
)
_GATHERED = (
    "in no group of the optimizer, which holds FSDP's gathered copies of them instead, and those "
    "never keep a gradient. The optimizer was built while they were gathered, as they are after a "
    "forward pass that had no backward."
)
_RESHARD = (
    "Build the optimizer right after fully_shard, before any forward pass. Or call reshard() on "
    "the model and on each of its FSDP modules first."
)
_FIXED = (
    "in no group of the optimizer, so never updated. They are used as a fixed backbone or a loss "
    "network is, but their gradients still cost time and memory."
)


def _held_as_copies(held: Iterable[Tensor]) -> list[Tensor]:
    """The sharded parameters in whose place an optimizer holds FSDP's gathered copies."""
    pairs = {x: fsdp.sharded_parameter(x) for x in held if x.requires_grad}
    return [sharded for sharded in pairs.values() if sharded not in pairs]


def _in_eval_mode(review: Review, optimized: set[Tensor]) -> set[Tensor]:
    """The parameters whose layer is in eval mode, while a trained layer is not."""
    uses = review.trace.forward.first_use.items()
    training = {x: place.modules[0].training for x, place in uses if place.modules}
    if not any(mode for x, mode in training.items() if x in optimized):
        return set()
    return {x for x, mode in training.items() if not mode}


def _fixed(review: Review, flow: Dataflow, optimized: set[Tensor]) -> set[Tensor]:
    """Left-out layers that also run on untrained inputs, are in eval mode, or are a model apart."""
    uses, models = flow.uses(optimized), review.inventory.models
    found = {x for x in uses if False in uses[x]} | _in_eval_mode(review, optimized)
    found.update(*(x.parameters() for x in models if optimized.isdisjoint(x.parameters())))
    return found & healthy.left_out(review.trace)


def _review_unregistered(review: Review, flow: Dataflow, optimized: set[Tensor]) -> None:
    """Parameters that get a gradient, but belong to neither the model nor an optimizer."""
    trace, inventory = review.trace, review.inventory
    used = [x for x in trace.forward.first_use if x in trace.backward.leaves and x.grad is not None]
    found = [x for x in used if x not in optimized and inventory.name_of(x) is None]
    if not found:
        return
    # A loss network runs on the output and on the target. It is often hidden on purpose.
    uses = flow.uses(optimized)
    of_loss = {x for x in found if len(uses[x]) == 2} | _in_eval_mode(review, optimized)
    modules = {x: inventory.first_name(trace.forward.first_use[x].modules) for x in found}
    in_model = grouped(found, lambda x: modules[x] is not None and x not in of_loss)
    for group, severity, use, fix in (
        (in_model[True], ERROR, "in forward", _REGISTER),
        (in_model[False], WARNING, "by the loss", "Add them to the optimizer."),
    ):
        if group:
            message = (
                f"{counted(len(group), 'trainable parameter')} (the first has shape "
                f"{list(group[0].shape)}): used {use}, but in neither model.parameters() nor the "
                "optimizer, so never updated."
            )
            finding = Finding(_KIND, severity, message, f"{fix} {FREEZE}", phase=OPTIMIZER)
            finding.module = modules[group[0]]
            finding.source = places.describe_lines(trace.forward.first_use[group[0]])
            review.report.findings.append(finding)


class NotInOptimizer(Check):
    order = 70

    def __init__(self) -> None:
        self._copied_into: set[Tensor | None] = set()
        self._flow = Dataflow()

    def after_kernel(self, call: OperationCall) -> None:
        self._flow.after_kernel(call)

    def on_operation(self, call: OperationCall) -> None:
        self._flow.on_operation(call)
        if call.about.name in ("copy", "_foreach_copy"):
            targets = tensors_in(call.given.args[0])
            self._copied_into.update(map(call.trace.inventory.parameter_behind, targets))

    def conclude(self, review: Review) -> None:
        if not review.trained:
            return
        if not review.inventory.optimizers:
            review.report.unchecked.append("weight updates: no optimizer was given, and none ran")
            return
        trace, gradients, optimized = review.trace, review.gradients, review.inventory.optimized
        missing = [x for x in review.parameters if not (x in optimized or review.updates[x].moved)]
        # A tensor that has a gradient although no loss depends on it is a master weight.
        if any(gradients[x].nonzero for x in optimized - trace.backward.leaves):
            copied = grouped(missing, self._copied_into.__contains__)
            why = "they are copied from master weights, which have not moved far enough to show"
            review.leave_unchecked(copied[True], why)
            missing = copied[False]
        missing = [x for x in missing if gradients[x].present or x in trace.forward.used_with_grad]
        gathered = set(_held_as_copies(optimized))
        groups = grouped(missing, gathered.__contains__)
        review.add(_KIND, groups[True], _GATHERED, _RESHARD, phase=OPTIMIZER)
        missing = groups[False]
        if missing and _fixed(review, self._flow, optimized).issuperset(missing):
            fixed, missing = [x for x in missing if gradients[x].present], []
            review.add(_KIND, fixed, _FIXED, f"{_ADD} {FREEZE}", severity=WARNING, phase=OPTIMIZER)
        stale = sum(fsdp.sharded_parameter(x) is x for x in healthy.stale_tensors(trace))
        of_stale = f"The optimizer holds {counted(stale, 'tensor')} that the model no longer has."
        what = "in no group of the optimizer, so never updated."
        what, fix = (f"{what} {of_stale}", _REBUILD) if stale else (what, _ADD)
        review.add(_KIND, missing, what, f"{fix} {FREEZE}", phase=OPTIMIZER)
        if stale and not missing:
            review.report.findings.append(Finding(_KIND, ERROR, of_stale, fix, phase=OPTIMIZER))
        if not trace.operations.collectives:  # sharding makes temporary parameters of its own
            _review_unregistered(review, self._flow, optimized)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        if len(step.sizes) == len(step.groups):
            return
        without = [x for x in step.groups if x not in step.sizes]
        found = [x for x in _held_as_copies(without) if x.grad is not None and x not in step.groups]
        if found:
            step.stop(
                step.finding(_KIND, found, f"got a gradient while {_GATHERED}", _RESHARD, OPTIMIZER)
            )
