"""The wrong parameters are trainable.

Observes:  which parameters require grad, and the tensors that modules hold as plain attributes.
Concludes: `suspect_setup`, if all that trains is a few vectors; or if forward uses a weight that
           requires grad, but that is no parameter and that no optimizer holds.
Excuses:   training all the biases or all the norms; prompts and other matrices; attributes that are
           computed from parameters, as weight norm's are.
"""

from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import listed
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings
from suregrad.doctor.report import FORWARD, WARNING, Finding, owner_of
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.places import Place

_KIND = "suspect_setup"
_FEW = 3
_PARAMETER_LAST = "Write nn.Parameter(x.to(...)), and not nn.Parameter(x).to(...)."


def _few_trainable(review: Review) -> Finding | None:
    inventory = review.inventory
    trainable = [x for x in inventory.trainable if x.numel()]
    frozen = [x for x in inventory.parameters.values() if not x.requires_grad]
    names = inventory.names_of(trainable)
    if not 0 < len(trainable) <= _FEW or any(x.ndim > 1 for x in trainable):
        return None
    kinds = {name.rpartition(".")[2] for name in names}
    left_out = [x for x in inventory.names_of(frozen) if x.rpartition(".")[2] in kinds]
    if not left_out or not any(x.ndim > 1 for x in frozen):
        return None  # all that have such a name are trained, as in BitFit or temperature scaling
    size, total = (sum(x.numel() for x in part) for part in (trainable, frozen + trainable))
    message = f"Only {listed(names)} can learn: {size:,} of the model's {total:,} weights."
    fix = (
        "Check the names or the pattern by which parameters are frozen against named_parameters()."
    )
    return Finding(_KIND, WARNING, message, fix, names, module=owner_of(names))


class SuspectParameters(Check):
    order = 120
    subject = "weights that are not parameters"

    def __init__(self) -> None:
        self._attributes: dict[Tensor, tuple[str, list[Tensor]]] = {}  # their names and leaves
        self._uses: dict[Tensor, Place] = {}
        self._seen: set[object] = set()

    def on_operation(self, call: OperationCall) -> None:
        if call.place.phase != FORWARD:
            return
        for module in (x for x in call.place.modules if x not in self._seen):
            self._seen.add(module)
            prefix = call.trace.inventory.name_of(module)
            for name, value in vars(module).items():
                if type(value) is Tensor and value.requires_grad:
                    with torch_private.unobserved():
                        leaves = [value] if value.is_leaf else places.leaves_from([value.grad_fn])
                    self._attributes[value] = f"{prefix}.{name}" if prefix else name, leaves
        for tensor in filter(self._attributes.__contains__, call.inputs):
            self._uses.setdefault(tensor, call.place)

    def conclude(self, review: Review) -> None:
        inventory, optimized = review.inventory, review.inventory.optimized
        review.report.findings += filter(None, [_few_trainable(review)])
        lost = [
            x
            for x in self._uses
            if not any(y in optimized or inventory.name_of(y) for y in self._attributes[x][1])
        ]
        if lost and not review.trace.operations.collectives:  # FSDP1 sets such attributes itself
            names, place = [self._attributes[x][0] for x in lost], self._uses[lost[0]]
            message = (
                f"{listed(names)}: it requires grad and forward uses it, but it is a plain tensor "
                "and not among model.parameters(), so nothing trains or saves it."
            )
            finding = findings.at(review.trace, place, _KIND, WARNING, message, _PARAMETER_LAST)
            finding.parameters = names
            review.report.findings.append(finding)
