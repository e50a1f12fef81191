"""The layers that behave differently in train mode and in eval mode."""

import re

from torch import nn

from suregrad._core import torch_private
from suregrad._core.text import counted, listed
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.inventory import Inventory

TRAIN_FIX = (
    "Call model.train() before training, and again after each evaluation. from_pretrained returns "
    "a model in eval mode. If dropout is meant to be off, set its probability to 0."
)
EVAL_FIX = "Call model.eval() before you evaluate, and model.train() afterwards."


def trains_asleep(layers: list[nn.Module], inventory: Inventory) -> str:
    names = [inventory.name_of(x) or type(x).__name__ for x in layers]
    return (
        "The model trains in eval mode, which turns off dropout and freezes batch statistics, in "
        f"{counted(len(layers), 'layer')}: {listed(names, 2)}."
    )


def evaluates_awake(moves_statistics: bool) -> str:
    effect = "its data moves batch norm's statistics" if moves_statistics else "dropout is on"
    return f"A forward without gradients, such as a validation, runs in train mode, so {effect}."


def is_dropout(call: OperationCall) -> bool:
    name, place = call.about.name, call.place
    if name.startswith("_scaled_dot_product"):
        return bool(torch_private.named_arguments(call.operation, *call.given).get("dropout_p"))
    if name not in ("bernoulli", "native_dropout"):
        return False
    if name == "native_dropout" and call.given.get(2, "train") is False:
        return False
    line = places.source_text(place.lines[0]) if place.lines else ""
    return "dropout" in place.torch_function or bool(re.search("dot_product|torch.dropout", line))


def has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None and hasattr(module, "momentum")


def _drops(module: nn.Module) -> bool:
    is_own = "Dropout" in type(module).__name__
    rate = getattr(module, "p" if is_own else "dropout", 0.0)
    is_single = isinstance(module, nn.RNNBase) and module.num_layers == 1
    return isinstance(rate, float) and rate > 0 and not is_single


def sleeping_layers(model: nn.Module) -> list[nn.Module]:
    """Dropouts and trained batch norms that are in eval mode."""

    def is_trained_norm(module: nn.Module) -> bool:
        return has_statistics(module) and all(x.requires_grad for x in module.parameters())

    return [x for x in model.modules() if not x.training and (_drops(x) or is_trained_norm(x))]
