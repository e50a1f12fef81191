"""A model trains in eval mode, or is evaluated in train mode.

Observes:  the mode of each dropout and batch norm as it runs, with gradients on or off, and
           whether the result of a forward without gradients is trained on.
Concludes: a `wrong_mode` warning, if the trained model is in eval mode with such layers; or if
           a forward that is only an evaluation runs in train mode.
Excuses:   single layers or frozen parts that are kept in eval mode; a forward without gradients
           whose result is trained on, such as a generator's or a teacher's.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, modes
from suregrad.doctor.report import FORWARD, WARNING, Finding
from suregrad.doctor.trace.events import OperationCall, tensors_in
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, ModelCall

_KIND = "wrong_mode"


def _updates_statistics(call: OperationCall) -> bool:
    module = call.place.modules[0]
    return "batch_norm" in call.about.name and module.training and modes.has_statistics(module)


class WrongMode(Check):
    order = 110
    subject = "train and eval modes"

    def __init__(self) -> None:
        self._findings: dict[str, Finding] = {}
        self._call: ModelCall | None = None
        self._in_eval_mode: dict[nn.Module, Place] = {}  # models that a backward pass went through
        # Forwards in train mode without gradients, by their line, until their result is trained on.
        self._evaluations: dict[Any, tuple[Place, bool]] = {}
        self._results: Any = WeakIdKeyDictionary()  # by storage: the lines that it comes from

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        self._call = call

    def after_kernel(self, call: OperationCall) -> None:
        if call.place.phase != FORWARD and call.grad_enabled:
            return
        sources = set().union(*(self._results.get(memory_of(x), ()) for x in call.inputs))
        if call.grad_enabled and any(x.requires_grad for x in call.inputs):
            for line in sources:
                self._evaluations.pop(line, None)
            sources = set()
        if call.place.modules and call.place.phase == FORWARD and self._call is not None:
            sources |= self._in_model(call, self._call)
        for result in tensors_in(call.result) if sources else ():
            if call.trace.inventory.parameter_behind(result) is None:
                self._results[memory_of(result)] = sources

    def _in_model(self, call: OperationCall, model: ModelCall) -> set[Any]:
        moves_statistics = _updates_statistics(call)
        is_dropout = call.place.modules[0].training and modes.is_dropout(call)
        if (is_dropout or moves_statistics) and not model.grad_enabled:
            _, earlier = self._evaluations.get(model.caller.lines, (None, False))
            place = model.caller._replace(modules=(model.module,))
            self._evaluations[model.caller.lines] = place, moves_statistics or earlier
            return {model.caller.lines}
        return set()

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        for call in backward.calls:
            if not call.module.training:
                self._in_eval_mode.setdefault(call.module, call.caller)

    def _trains_in_eval_mode(self, review: Review, model: nn.Module, place: Place) -> None:
        inventory = review.inventory
        whole = next((x for x in inventory.models if any(model is y for y in x.modules())), model)
        layers = modes.sleeping_layers(model)
        if layers and not whole.training and _learns(review, model):
            message = modes.trains_asleep(layers, inventory)
            finding = findings.at(review.trace, place, _KIND, WARNING, message, modes.TRAIN_FIX)
            self._findings.setdefault(finding.fix, finding)

    def conclude(self, review: Review) -> None:
        for model, place in self._in_eval_mode.items():
            self._trains_in_eval_mode(review, model, place)
        for place, moves_statistics in self._evaluations.values():
            if _learns(review, place.modules[0]):
                message = modes.evaluates_awake(moves_statistics)
                finding = findings.at(review.trace, place, _KIND, WARNING, message, modes.EVAL_FIX)
                self._findings.setdefault(finding.fix, finding)
        review.report.findings += self._findings.values()


def _learns(review: Review, model: nn.Module) -> bool:
    """Unlike a teacher or a perceptual network, which no optimizer holds."""
    optimized = review.inventory.optimized
    trained: list[Tensor] = [x for x in model.parameters() if review.has_gradient(x)]
    return any(x in optimized or not optimized for x in trained)
