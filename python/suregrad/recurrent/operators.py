"""The operators `suregrad::lstm` and `suregrad::lstm_gradients`, and their first-use check."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import argument_checks, custom_ops, memory, saving, storage, torch_private
from suregrad.backends import first_use, library
from suregrad.recurrent.float64 import Float64LSTM
from suregrad.recurrent.interface import Backend, Gradients, Layer, Upstream
from suregrad.recurrent.native import CBackend
from suregrad.recurrent.portable import PortableBackend

BACKENDS: dict[str, Backend] = {
    "native": CBackend(library.NATIVE),
    "reference": CBackend(library.REFERENCE),
    "portable": PortableBackend(),
}
_LAYER_SCHEMA = custom_ops.schema_of(Layer)


class ForwardInputs(NamedTuple):
    """The arguments of `suregrad::lstm`. `unpack` takes them flat, as torch passes them."""

    layer: Layer
    keep: bool  # whether to save what backward needs
    backend: str

    @classmethod
    def unpack(cls, flat: Sequence[Any]) -> "ForwardInputs":
        *layer, keep, backend = flat
        return cls(Layer(*layer), keep, backend)


class ForwardOutputs(NamedTuple):
    h: Tensor  # [time, batch, hidden]
    c: Tensor  # [time, batch, hidden]
    saved: Tensor  # flat, in the backend's own layout; empty without `keep`


class BackwardInputs(NamedTuple):
    """The arguments of `suregrad::lstm_gradients`, which returns the fields of `Gradients`."""

    layer: Layer
    upstream: Upstream
    saved: Tensor
    needs: Sequence[bool]  # for each field of `Gradients`; one that is not needed comes back empty
    backend: str

    @classmethod
    def unpack(cls, flat: Sequence[Any]) -> "BackwardInputs":
        *layer, upstream_h, upstream_c, saved, needs, backend = flat
        return cls(Layer(*layer), Upstream(upstream_h, upstream_c), saved, needs, backend)


def _known_answers(
    backend: str, device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> Iterator[first_use.Answer]:
    """The backend's results for a small layer, each beside its float64 value."""
    time, batch, inputs, hidden = 3, 7, 5, 18
    shapes = [(time, batch, inputs), (inputs, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)]
    shapes += [(batch, hidden)] * 2 + [(time, batch, hidden)] * 3
    given = [first_use.fixed_values(2 + n, dtype, *shape) / 4 for n, shape in enumerate(shapes)]

    *tensors, upstream_h, upstream_c = (each.to(device) for each in given)
    layer, upstream = Layer(*tensors), Upstream(upstream_h, upstream_c)
    h, c, saved = _forward(ForwardInputs(layer, True, backend))
    needs = [True] * len(Gradients._fields)
    gradients = _backward(BackwardInputs(layer, upstream, saved, needs, backend))

    *arrays, array_h, array_c = (each.double().numpy() for each in given)
    exact = Float64LSTM(*arrays)
    names = "h", "c", *(f"gradient of {each}" for each in Gradients._fields)
    expected = exact.h, exact.c, *exact.gradients(array_h, array_c)
    for name, tensor, array in zip(names, (h, c, *gradients), expected, strict=True):
        yield f"LSTM: {name}", tensor, array.reshape(-1).tolist()


def _checked_backend(name: str, layer: Layer, **others: Tensor | None) -> Backend:
    """Raises if a tensor is too large or has no storage, or the backend fails its first use."""
    time, batch, _ = layer.state_shape  # compiled code has not checked these
    argument_checks.check_limit("The number of time steps", time)
    argument_checks.check_limit("Time steps * batch size", time * batch)
    storage.check_storage(**layer._asdict(), **others)
    first_use.ensure(name, layer.input.device, layer.input.dtype, None, _known_answers)
    return BACKENDS[name]


def _empty_outputs(call: ForwardInputs) -> ForwardOutputs:
    length, dtype = BACKENDS[call.backend].saved_layout(call.layer)
    h, c = (call.layer.input.new_empty(call.layer.state_shape) for _ in range(2))
    return ForwardOutputs(h, c, h.new_empty(length if call.keep else 0, dtype=dtype))


def _forward(call: ForwardInputs) -> ForwardOutputs:
    backend = _checked_backend(call.backend, call.layer)
    h, c, saved = _empty_outputs(call)
    if saved.is_cpu and saved.nbytes >= memory.LARGE_BYTES:
        saved = memory.saved_state(saved.numel(), saved.dtype)
    backend.forward(call.layer, h, c, saved if call.keep else None)
    return ForwardOutputs(h, c, saved)


def _empty_gradients(call: BackwardInputs) -> tuple[Tensor, ...]:
    tensors = (getattr(call.layer, name) for name in Gradients._fields)
    pairs = zip(tensors, call.needs, strict=True)
    return tuple(call.layer.input.new_empty(x.shape if needed else 0) for x, needed in pairs)


def _backward(call: BackwardInputs) -> tuple[Tensor, ...]:
    others = {"saved": call.saved, "h_gradient": call.upstream.h, "c_gradient": call.upstream.c}
    backend = _checked_backend(call.backend, call.layer, **others)
    gradients = _empty_gradients(call)
    needed = Gradients(*custom_ops.only_needed(gradients, call.needs))
    backend.backward(call.layer, call.upstream, call.saved.contiguous(), needed)
    return gradients


def _can_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether there is no compiler, dispatch mode or tensor subclass that must see the operator."""
    plain = (
        x is None or type(x) is torch.nn.Parameter or torch_private.is_plain(x) for x in tensors
    )
    return all(plain) and not torch_private.has_modes()


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call, saved = ForwardInputs.unpack(inputs), ForwardOutputs(*output).saved
    ctx.save_for_backward(*saving.aliases(call.layer), saved)
    # Sampling the parameters too would add a tenth to a short sequence's time.
    borrowed = {name: x for name, x in call.layer._asdict().items() if saving.is_borrowed(x)}
    ctx.fingerprints = dict(zip(borrowed, saving.fingerprints(borrowed), strict=True))
    ctx.backend = call.backend
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_h: Tensor | None, grad_c: Tensor | None, grad_saved: None) -> Any:
    for upstream in (grad_h, grad_c):
        if upstream is not None:
            argument_checks.check_no_tangent("The upstream gradient", upstream)
    *layer, saved = ctx.saved_tensors
    borrowed = {name: getattr(Layer(*layer), name) for name in ctx.fingerprints}
    saving.check_unchanged(borrowed, list(ctx.fingerprints.values()))
    needs = [bool(x) for x, _ in zip(ctx.needs_input_grad, Gradients._fields, strict=False)]
    flat = *layer, grad_h, grad_c, saved, needs, ctx.backend
    direct = not torch.is_grad_enabled() and _can_skip_dispatcher([*layer, grad_h, grad_c])
    with torch_private.autocast_off():
        gradients = _backward(BackwardInputs.unpack(flat)) if direct else _LSTM_GRADIENTS(*flat)
    return *custom_ops.only_needed(gradients, needs), None, None, None  # update, keep and backend


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("suregrad.LSTM has no double backward. Use torch.nn.LSTM for that.")


_LSTM_GRADIENTS = custom_ops.register(
    "lstm_gradients",
    f"{_LAYER_SCHEMA}, Tensor? of_h, Tensor? of_c, Tensor saved, bool[] needs, str backend",
    [f"{name}_gradient" for name in Gradients._fields],
    run=lambda *flat: _backward(BackwardInputs.unpack(flat)),
    fake=lambda *flat: _empty_gradients(BackwardInputs.unpack(flat)),
    backward=_refuse_double_backward,
)
_LSTM = custom_ops.register(
    "lstm",
    f"{_LAYER_SCHEMA}, bool keep, str backend",
    ForwardOutputs._fields,
    run=lambda *flat: tuple(_forward(ForwardInputs.unpack(flat))),
    fake=lambda *flat: tuple(_empty_outputs(ForwardInputs.unpack(flat))),
    backward=_differentiate,
    setup_context=_setup_context,
)


class _Direct(torch.autograd.Function):
    """`suregrad::lstm` without the dispatcher, which costs a tenth of a short sequence's time."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Tensor, ...]:
        with torch_private.autocast_off(), memory.memory_errors():
            outputs = tuple(_forward(ForwardInputs.unpack(flat)))
        _setup_context(ctx, flat, outputs)
        return outputs

    backward = staticmethod(_differentiate)


def lstm(layer: Layer, backend: str) -> tuple[Tensor, Tensor]:
    """Every step's h and c, each [time, batch, hidden]."""
    keep = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in layer)
    direct = not torch.compiler.is_compiling() and _can_skip_dispatcher(layer)
    h, c, _ = (_Direct.apply if direct else _LSTM)(*layer, keep, backend)
    return h, c
