"""The optimizer does not hold the parameters that are being trained.

Observes:  the optimizers' groups, the parameters that forward uses, and copies into parameters.
Concludes: `not_in_optimizer`, for parameters that no group holds, groups that hold tensors which
           the model no longer has, and layers that neither the model nor a group holds.
Excuses:   parameters that move anyway, by a hand-written update or from master weights. One that
           only the loss uses, outside the model, is a warning.
"""

from torch import Tensor

from suregrad._core.text import counted
from suregrad.doctor.checks import Check, Review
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


def _review_unregistered(review: Review, optimized: set[Tensor]) -> None:
    """Parameters that get a gradient, but belong to neither the model nor an optimizer."""
    trace, inventory = review.trace, review.inventory
    used = [x for x in trace.forward.first_use if x in trace.backward.leaves and x.grad is not None]
    found = [x for x in used if x not in optimized and inventory.name_of(x) is None]
    modules = {x: inventory.first_name(trace.forward.first_use[x].modules) for x in found}
    in_model = grouped(found, lambda x: modules[x] is not None)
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

    def on_operation(self, call: OperationCall) -> None:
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
        unnamed = [x for x in optimized if x.requires_grad and review.inventory.name_of(x) is None]
        stale = sum(not gradients[x].present for x in unnamed)
        of_stale = f"The optimizer holds {counted(stale, 'tensor')} that the model no longer has."
        what = "in no group of the optimizer, so never updated."
        what, fix = (f"{what} {of_stale}", _REBUILD) if stale else (what, _ADD)
        review.add(_KIND, missing, what, f"{fix} {FREEZE}", phase=OPTIMIZER)
        if stale and not missing:
            review.report.findings.append(Finding(_KIND, ERROR, of_stale, fix, phase=OPTIMIZER))
        if not trace.operations.collectives:  # sharding makes temporary parameters of its own
            _review_unregistered(review, optimized)
