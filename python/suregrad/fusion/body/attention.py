"""Runs a module's `scaled_dot_product_attention` and rotary embedding on the kernels."""

import contextvars
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import argument_checks, torch_private
from suregrad.fusion.body import linears, record, rotary
from suregrad.fusion.body.record import Layer, Unfit
from suregrad.fusion.subclass import Forward, own_forward
from suregrad.layers import operators
from suregrad.layers.attention import attention

_running: contextvars.ContextVar[Layer] = contextvars.ContextVar("layer")
NO_CALL = "it is no MLP, and has not called scaled_dot_product_attention or a rotary function"


def might_attend(module: nn.Module) -> bool:
    """A module with a list of others in it is a whole model, or a stack of its blocks."""
    is_stack = any(isinstance(each, nn.ModuleList) for each in module.modules())
    is_called = type(module).forward is not nn.Module.forward and not is_stack
    return is_called and sum(map(linears.is_linear, torch_private.children(module).values())) >= 2


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The arguments are torch's. What it would refuse is left to it."""
    mask = attn_mask
    autocast = argument_checks.active_autocast("cpu")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).float()
    elif mask is not None and autocast and mask.dtype in record.DTYPES:
        mask = mask.to(autocast)  # as in torch, where float32's least value becomes -inf
    record.check_tensors([query, key, value, mask])
    if dropout_p or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        raise Unfit("its attention has dropout, or a bias that is trained")
    if autocast:
        query, key, value = (each.to(autocast) for each in (query, key, value))
    if not _fit(query, key, value, mask, enable_gqa) or (is_causal and mask is not None):
        raise Unfit("the kernel does not take the shapes or dtypes of its attention")
    if record.is_too_few(query.shape[2]):
        return None
    scale = query.shape[3] ** -0.5 if scale is None else scale
    result = attention(operators.Attention(query, key, value, mask, scale, bool(is_causal)))
    _running.get().kernels["attention"] = None
    # For such a mask torch's result is contiguous, and may be written to.
    is_copied = mask is not None and mask.ndim == 3
    return result.clone(memory_format=torch.contiguous_format) if is_copied else result


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    if not (
        query.ndim == key.ndim == 4 and key.shape == value.shape and query.numel() and key.numel()
    ):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
    same = query.shape[::3] == key.shape[::3] and query.dtype == key.dtype == value.dtype
    scores = *query.shape[:3], key.shape[2]
    mask_fits = mask is None or (
        2 <= mask.ndim <= 4
        and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    return heads_fit and same and mask_fits


class _Intercepting(record.OwnMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            found = record.attempt(_running.get(), lambda: _attend(*args, **kwargs))
            if found is not None:
                return found
        return function(*args, **kwargs)


@functools.lru_cache(256)
def _with_rotary(forward: Forward) -> Any:
    return rotary.rebound(forward, _running.get)


def fused_forward(original: Forward) -> Forward:
    @functools.wraps(original)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = own_forward(module)
        if torch.compiler.is_compiling() or not (layer := record.layer_of(module)):
            return own(module, *args, **kwargs)
        given = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if given is not None and not given.is_cpu:
            layer.obstacle = record.on_device(given)
            return own(module, *args, **kwargs)
        if given is not None and given.is_nested:  # nn.TransformerEncoder then forbids any mode
            layer.obstacle = "it is given a nested tensor"
            return own(module, *args, **kwargs)
        token = _running.set(layer)
        try:
            with _Intercepting():
                return _with_rotary(own)(module, *args, **kwargs)
        finally:
            _running.reset(token)

    return forward
