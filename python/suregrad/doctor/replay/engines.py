"""What the doctor can and cannot do under DeepSpeed.

ZeRO and DeepSpeed's 16-bit optimizers move each gradient into a buffer of their own, often during
backward, and update copies of the weights. The operations are traced as ever, but `.grad` and the
optimizer's groups no longer show what becomes of a parameter.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from suregrad.distributed import deepspeed
from suregrad.doctor.replay.state import Snapshot, live_instances
from suregrad.doctor.report import Report

PARTITIONED = (
    "The doctor cannot read weights that ZeRO-3 has partitioned. Check the model before "
    "DeepSpeed takes it, or with a lower stage of ZeRO."
)
_UNCHECKED = (
    "the parameters' gradients and updates: DeepSpeed keeps them in buffers of its own. Check the "
    "model once without DeepSpeed."
)
_FROM_GRADIENTS = (
    *("no_gradient", "zero_gradient", "wrong_gradient"),
    *("not_in_optimizer", "update_lost", "bad_accumulation"),
)


def is_partitioned(model: nn.Module) -> bool:
    return any(map(deepspeed.is_partitioned, model.parameters()))


def engines_of(models: Sequence[nn.Module]) -> list[Any]:
    """The engines that train some of their parameters."""
    if (kind := deepspeed.engine_class()) is None:
        return []
    own = {x for model in models for x in model.parameters()}
    engines = filter(deepspeed.has_optimizer, live_instances(kind))
    return [each for each in engines if not own.isdisjoint(each.parameters())]


def hides_gradients(models: Sequence[nn.Module]) -> bool:
    return any(map(deepspeed.updates_copies, engines_of(models)))


def save(snapshot: Snapshot, model: nn.Module) -> None:
    for engine in engines_of([model]):
        snapshot.add([vars(each) for each in deepspeed.stateful_parts(engine)])


def leave_parameters_unchecked(report: Report) -> None:
    """Takes out what was concluded from `.grad` and the optimizer's groups."""
    report.findings[:] = [each for each in report.findings if each.kind not in _FROM_GRADIENTS]
    for noun in ("parameter", "gradient slope"):
        report.verified.pop(noun, None)
    report.unchecked.append(_UNCHECKED)
