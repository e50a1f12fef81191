"""Keeps two of PEFT's layers from making a tensor of the head's size for every chunk.

This module holds every use of their internals. A layer that is not as expected is left as it is.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.losses.chunk_mode import ThroughChunk
from suregrad.losses.heads import obstacle

_TILE_ELEMENTS = 1 << 18


def _is_peft(module: nn.Module, name: str, *members: str) -> bool:
    kind = type(module)
    is_named = kind.__name__ == name and kind.__module__.startswith("peft.")
    return is_named and all(hasattr(module, member) for member in members)


def _is_plain(layer: Any) -> bool:
    return obstacle(layer) is None and torch_private.is_unhooked(layer)


def _dora_norm(layer: Any, x: Tensor, given: dict[str, Any]) -> Tensor:
    """PEFT's norm of each row of the merged weight, a tile of the vocabulary at a time."""
    weight, down, up = (given[name].weight.detach() for name in ("base_layer", "lora_A", "lora_B"))
    rows, norm = max(_TILE_ELEMENTS // weight.shape[1], 1), x.new_empty(len(weight))
    for start in range(0, len(weight), rows):
        tile = slice(start, start + rows)
        change = (up[tile] @ down).to(x.dtype)
        norm[tile] = layer.get_weight_norm(weight[tile].to(x.dtype), change, given["scaling"])
    return norm


def _dora_forward(layer: Any, mode: ThroughChunk, norms: dict[nn.Module, Tensor]) -> Any:
    """DoRA merges its adapter into a copy of the weight, only to take a norm that is constant.

    The norm is computed once. PEFT's own forward then runs with it, and with an empty weight.
    """
    original = layer.forward

    def forward(x: Tensor, **given: Any) -> Any:
        base, result = given.get("base_layer"), given.get("base_result")
        plain = all(_is_plain(given.get(name)) for name in ("base_layer", "lora_A", "lora_B"))
        if base is None or not plain or layer.fan_in_fan_out or "base_result" not in given:
            return original(x, **given)
        bias = None if result is None else base.bias
        result = mode.linear(x, base.weight, cast=True) if result is None else result
        if result is None:
            return original(x, **given)
        if layer not in norms:
            norms[layer] = _dora_norm(layer, x, given)
        empty = x.new_empty(0)
        given.update(base_layer=types.SimpleNamespace(weight=empty, bias=bias), base_result=result)
        with (
            patched(layer, "get_lora_weight", lambda *args, **kwargs: empty),
            patched(layer, "get_weight_norm", lambda *args, **kwargs: norms[layer]),
        ):
            return original(x, **given)

    return forward


def _trainable_tokens_forward(layer: Any) -> Any:
    """The trained rows replace columns of the logits, and not rows in a copy of the weight."""
    original, base = layer.forward_adapters, layer.base_layer

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        adapters: list[str] = []

        def unmerged(active_adapters: list[str]) -> Any:
            adapters.extend(x for x in active_adapters if x in layer.trainable_tokens_delta)
            return base.weight

        with patched(layer, "get_merged_weights", unmerged):
            logits = original(x, *args, **kwargs)
        for name in adapters:
            entries = torch.tensor(layer.token_indices[name], device=logits.device)
            rows = layer.trainable_tokens_delta[name].to(base.weight)
            bias = None if base.bias is None else base.bias[entries]
            logits = logits.index_copy(-1, entries, F.linear(x, rows, bias))
        return logits

    return forward


@contextlib.contextmanager
def without_weight_copies(
    modules: list[Any], mode: ThroughChunk, norms: dict[nn.Module, Tensor]
) -> Iterator[None]:
    """`norms` starts empty, and serves all the chunks of one loss."""
    tokens_members = "get_merged_weights", "forward_adapters", "trainable_tokens_delta"
    with contextlib.ExitStack() as stack:
        for layer in modules:
            if _is_peft(layer, "DoraLinearLayer", "get_lora_weight", "get_weight_norm"):
                stack.enter_context(patched(layer, "forward", _dora_forward(layer, mode, norms)))
            elif _is_peft(layer, "TrainableTokensLayer", *tokens_members) and isinstance(
                layer.base_layer, nn.Linear
            ):
                forward = _trainable_tokens_forward(layer)
                stack.enter_context(patched(layer, "forward_adapters", forward))
        yield
