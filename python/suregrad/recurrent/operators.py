"""The operators `suregrad::lstm` and `suregrad::lstm_gradients`, and their first-use check."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad import memory, torch_private
from suregrad.backends import library
from suregrad.losses import checks, first_use, known_answers, operators, storage
from suregrad.recurrent import exact
from suregrad.recurrent.interface import DIFFERENTIABLE, Backend, Layer
from suregrad.recurrent.native import CBackend
from suregrad.recurrent.portable import PortableBackend

BACKENDS: dict[str, Backend] = {
    "native": CBackend(library.NATIVE),
    "reference": CBackend(library.REFERENCE),
    "portable": PortableBackend(),
}
_PASSIVE = torch.nn.Parameter, type(None)
_FIELDS = len(Layer._fields)
_SCHEMA = (
    "Tensor input, Tensor kernel, Tensor recurrent_kernel, Tensor bias, Tensor? h0, Tensor? c0, "
    "Tensor? update"
)


def _known_answers(
    name: str, device: torch.device, dtype: torch.dtype
) -> Iterator[first_use.Answer]:
    time, batch, inputs, hidden = 3, 7, 5, 18
    shapes = [(time, batch, inputs), (inputs, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)]
    shapes += [(batch, hidden)] * 2 + [(time, batch, hidden)] * 3
    given = [known_answers.floats(2 + n, dtype, *shape) / 4 for n, shape in enumerate(shapes)]
    arrays = [each.double().numpy() for each in given]
    given = [each.to(device) for each in given]
    h, c, saved = _forward(*given[:_FIELDS], True, name)
    found = _backward(*given, saved, [True] * DIFFERENTIABLE, name)
    run = exact.Run(arrays[:_FIELDS])
    names = "h", "c", *(f"gradient of {each}" for each in Layer._fields[:DIFFERENTIABLE])
    expected = run.h[1:], run.c[1:], *run.gradients(*arrays[_FIELDS:])
    for title, tensor, array in zip(names, (h, c, *found), expected, strict=True):
        yield f"LSTM: {title}", tensor, array.reshape(-1).tolist()


def _start(layer: Layer, name: str, **others: Tensor | None) -> Backend:
    storage.check_storage(**layer._asdict(), **others)
    first_use.ensure(name, layer.input.device, layer.input.dtype, None, _known_answers)
    return BACKENDS[name]


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, (keep, name) = Layer(*arguments[:_FIELDS]), arguments[_FIELDS:]
    length, dtype = BACKENDS[name].saved_layout(layer)
    h, c = (layer.input.new_empty(layer.state_shape) for _ in range(2))
    return h, c, h.new_empty(length if keep else 0, dtype=dtype)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, (keep, name) = Layer(*arguments[:_FIELDS]), arguments[_FIELDS:]
    backend, (h, c, saved) = _start(layer, name), _fake_forward(*arguments)
    if saved.is_cpu and saved.nbytes >= memory.LARGE_BYTES:
        saved = memory.saved_state(saved.numel(), saved.dtype)
    backend.forward(layer, h, c, saved if keep else None)
    return h, c, saved


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:DIFFERENTIABLE], arguments[-2], strict=True)
    return tuple(arguments[0].new_empty(x.shape if needed else 0) for x, needed in pairs)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, (*upstream, saved, needs, name) = Layer(*arguments[:_FIELDS]), arguments[_FIELDS:]
    backend, gradients = _start(layer, name, saved=saved), _fake_backward(*arguments)
    backend.backward(layer, upstream, saved.contiguous(), operators.only_needed(gradients, needs))
    return gradients


def _is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether no compiler, mode or subclass needs to see an operator."""
    plain = (type(x) in _PASSIVE or torch_private.is_plain(x) for x in tensors)
    return all(plain) and not torch_private.has_modes()


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_FIELDS], output[2])
    ctx.backend = inputs[-1]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, of_h: Tensor | None, of_c: Tensor | None, unused: None) -> Any:
    for upstream in (of_h, of_c):
        if upstream is not None:
            checks.check_no_tangent("The upstream gradient", upstream)
    *layer, saved = ctx.saved_tensors
    needs = [bool(each) for each in ctx.needs_input_grad[:DIFFERENTIABLE]]
    direct = not torch.is_grad_enabled() and _is_unwatched([*layer, of_h, of_c])
    with torch_private.autocast_off():
        found = (_backward if direct else _GRADIENTS)(*layer, of_h, of_c, saved, needs, ctx.backend)
    return *operators.only_needed(found, needs), None, None, None


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("suregrad.LSTM has no double backward. Use torch.nn.LSTM for that.")


_GRADIENTS = operators.register(
    "lstm_gradients",
    f"{_SCHEMA}, Tensor? of_h, Tensor? of_c, Tensor saved, bool[] needs, str backend",
    DIFFERENTIABLE,
    run=_backward,
    fake=_fake_backward,
    backward=_refuse_double_backward,
)
_LSTM = operators.register(
    "lstm",
    f"{_SCHEMA}, bool keep, str backend",
    3,
    run=_forward,
    fake=_fake_forward,
    backward=_differentiate,
    setup_context=_setup_context,
)


class _Direct(torch.autograd.Function):
    """The same without the dispatcher, whose round trip is a tenth of a short sequence's time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with torch_private.autocast_off(), memory.memory_errors():
            results = _forward(*arguments)
        _setup_context(ctx, arguments, results)
        return results

    backward = staticmethod(_differentiate)


def lstm(tensors: Sequence[Any], keep: bool, backend: str) -> tuple[Tensor, Tensor]:
    """Every step's h and c, from the fields of a `Layer`."""
    direct = not torch.compiler.is_compiling() and _is_unwatched(tensors)
    h, c, _ = (_Direct.apply if direct else _LSTM)(*tensors, keep, backend)
    return h, c
