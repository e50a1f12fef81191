"""A batch has nothing to learn from.

Observes:  the labels that reach an NLL loss or one of suregrad's, or are compared with -100.
Concludes: `no_labels`, if every one of them is ignored.
Excuses:   labels in another micro-batch or on another rank, unless this one's mean was 0 / 0; a
           NaN that came earlier; a bare comparison with -100, if there are gradients all the same.
"""

from suregrad.doctor import host
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.report import ERROR, Finding
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.places import Site
from suregrad.losses.passes import SavedPlan
from suregrad.losses.signatures import LossOutputs, StatsOutputs
from suregrad.losses.soft.passes import Facts
from suregrad.losses.soft.signatures import SoftOutputs

_USUAL_IGNORE_INDEX = -100
_MESSAGE = "Every label of the batch is ignored, so the loss is 0 or NaN and nothing is learnt."
_FIX = (
    "Check the masking of the labels, and whether truncation cuts every answer off. Raise the "
    "maximum length, or drop the examples that have no answer left."
)


def _has_labels(call: OperationCall) -> bool | None:
    """None for an operation that says nothing about labels."""
    name, args = call.about.name, call.given.args
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        _, target, _, _, ignore_index = args
        return bool((host.values(target) != ignore_index).any())
    if name in ("suregrad::loss", "suregrad::token_stats"):
        outputs = LossOutputs if name.endswith("loss") else StatsOutputs
        return SavedPlan.unpacked(outputs(*call.result).saved_plan).live != 0
    if name == "suregrad::soft":
        return Facts.unpacked(SoftOutputs(*call.result).saved_plan).live != 0
    compares = name in ("ne", "eq") and not call.about.written
    if compares and type(args[1]) is int and args[1] == _USUAL_IGNORE_INDEX:
        return bool((host.values(args[0]) != _USUAL_IGNORE_INDEX).any())
    return None


class NoLabels(Check):
    order = 30
    _saw_labels = False
    _site: Site | None = None  # the first call whose labels were all ignored

    def after_kernel(self, call: OperationCall) -> None:
        if has_labels := _has_labels(call):
            self._saw_labels = True
        elif has_labels is not None:
            self._site = self._site or call.site

    def find_causes(self, review: Review) -> None:
        saw_labels = review.on_any_rank(self._saw_labels)
        if (site := self._site) is None:
            return
        nan_origin = review.trace.provenance.origin
        if saw_labels:
            excused = nan_origin is not site
        elif nan_origin is not None:
            excused = nan_origin.order < site.order
        else:
            has_gradients = any(each.nonzero for each in review.gradients.values())
            excused = has_gradients and site.op.startswith(("aten.ne.", "aten.eq."))
        if not excused:
            names = review.inventory.names_of(review.inventory.trainable)
            where = review.located(site, blame_function=False)
            review.add_cause(Finding("no_labels", ERROR, _MESSAGE, _FIX, names, **where), site)
