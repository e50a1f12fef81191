"""Finds the modules of a body that the kernels might stand in for, and says what became of each."""

from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from suregrad._core import torch_private
from suregrad.backends import library
from suregrad.fusion import subclass
from suregrad.fusion.body import attention, linears, mlps, norms, record, rotary
from suregrad.fusion.body.record import Layer, Probe, Unfit, layer_of
from suregrad.fusion.heads import has_other_forward
from suregrad.fusion.record import fusion_of

_USUAL_WIDTH = 64  # for the first probe of a norm without parameters


def _guess(module: nn.Module) -> tuple[Probe, int] | None:
    """What the module might be, and the width of its input."""
    if linears.might_be_linear(module):
        return linears.probe_linear, linears.sizes_of(module)[0]
    if linears.might_be_lora(module):
        return linears.probe_lora, linears.sizes_of(module)[0]
    if norms.might_be_norm(module):
        stated = getattr(module, "normalized_shape", None) or [_USUAL_WIDTH]
        widths = [
            *map(len, norms.vectors_of(module).values()),
            *torch_private.leaves(tuple(stated)),
        ]
        return norms.probe_norm, widths[0]
    if mlps.might_be_mlp(module):
        first = next(filter(linears.is_linear, module.children()))
        return mlps.probe_mlp, linears.sizes_of(first)[0]
    return None


def _fuse(module: nn.Module) -> None:
    guess = _guess(module)
    if guess is None and not attention.might_attend(module):
        return
    layer = Layer(guess and guess[0])
    layer.obstacle = attention.NO_CALL
    if guess is not None:
        subclass.align_parameters(module)
        dtypes = (x.dtype for x in module.parameters() if x.dtype in record.DTYPES)
        like = torch.empty(1, 1, guess[1], dtype=next(dtypes, torch.float32), device="meta")
        try:
            if not guess[1]:  # as ZeRO-3 leaves a weight between its calls
                raise Unfit("it has not been called yet")
            layer.note(guess[0](module, like).kernel)
        except Unfit as reason:
            layer.obstacle = str(reason)
            if isinstance(reason, record.KeepsTensors):
                layer.probe = None  # another probe would leave another tensor there
    if layer.probe is mlps.probe_mlp and layer.obstacle:
        layer.probe = None  # attention has such linear layers too
    subclass.install(module, record.fused_forward if layer.probe else attention.fused_forward)
    vars(module)[record.ATTRIBUTE] = layer


def _inner_first(module: nn.Module, left_out: Collection[nn.Module]) -> Iterator[nn.Module]:
    if module not in left_out and not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            yield from _inner_first(child, left_out)
        yield module


def fuse_body(root: nn.Module, heads: Collection[nn.Module] = ()) -> None:
    """Modules that are fused already stay as they are."""
    library.require()
    rotary.forget()
    for module in _inner_first(root, heads):
        # Torch changes the class of these, at their first call or to remove a parametrization.
        is_changing = isinstance(module, LazyModuleMixin) or is_parametrized(module)
        if not (is_changing or has_other_forward(module) or layer_of(module) or fusion_of(module)):
            _fuse(module)


def unfuse_body(root: nn.Module) -> None:
    for module in root.modules():
        if vars(module).pop(record.ATTRIBUTE, None):
            subclass.remove(module)


def outcomes(
    model: nn.Module, heads: Collection[nn.Module]
) -> tuple[dict[str, str], dict[str, str]]:
    """By name, the kernel of each fused module, and the reason of each that is left alone."""
    body = set(_inner_first(model, heads))
    named = {name: module for name, module in model.named_modules() if module in body}
    fused, skipped = {}, {}
    for name, module in named.items() if any(map(layer_of, body)) else ():
        layer, weight = layer_of(module), next(module.parameters(bool(layer_of(module))), None)
        if layer is None:
            if weight is not None:
                kind = type(module).__name__
                replaced = has_other_forward(module)
                skipped[name] = (
                    "its forward has been replaced"
                    if replaced
                    else f"no kernel does the work of {kind}"
                )
        elif weight is not None and not weight.is_cpu:
            skipped[name] = record.on_device(weight)
        elif layer.obstacle is None or (layer.probe is None and layer.kernels):
            fused[name] = " and ".join(layer.kernels)
        else:
            skipped[name] = layer.obstacle
    return fused, skipped
