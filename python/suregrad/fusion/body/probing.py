"""Runs a module's own code on random values, apart from the model, to learn what it computes.

A probe shows more than the values that it tries. It allows no operator with a threshold but ReLU,
which it must reach. So code that agrees with a formula has no clamp that would show elsewhere.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad.fusion.body.record import KeepsTensors, Unfit, settings
from suregrad.fusion.body.steadiness import check_steady
from suregrad.fusion.subclass import PREFIX, own_forward
from suregrad.fusion.warning import warn_of_stored_tensor

_ALLOWED = frozenset(
    """
    add sub rsub mul div neg pow reciprocal sqrt rsqrt sum mean var std var_mean linalg_vector_norm
    native_layer_norm _fused_rms_norm relu silu gelu sigmoid tanh erf mm addmm bmm cat stack repeat
    clone copy _to_copy _unsafe_view empty empty_like new_empty zeros_like ones_like scalar_tensor
    """.split()  # noqa: SIM905
)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-7, torch.bfloat16: 2**-5}


class _OnlyAllowed(torch_private.DispatchMode):
    def __init__(self, numbers: list[float]) -> None:
        super().__init__()
        self._numbers = numbers
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        if not function.is_view and name.removesuffix("_") not in _ALLOWED:
            raise Unfit(f"it calls {name}, which the kernel does not")
        if any(isinstance(each, nn.Parameter) for each in torch_private.leaves(args)):
            raise Unfit("it reads a parameter that is not its own")
        if name.startswith("relu") and not args[0].min() < 0 < args[0].max():
            raise Unfit("it has a threshold that the probe does not reach")
        self._numbers += [each for each in args if isinstance(each, float)]
        result = function(*args, **(kwargs or {}))
        self.made += [weakref.ref(x) for x in torch_private.leaves(result) if isinstance(x, Tensor)]
        return result


def _unseen(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a copy that the probe itself keeps."""
    with torch_private.modes_off():
        return function(x)


@contextlib.contextmanager
def apart(autocast: torch.dtype | None = None) -> Iterator[None]:
    """Hides a probe from the caller's modes, autocast and checkpoints."""
    with (
        torch_private.modes_off(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: _unseen(Tensor.detach, x), lambda x: x),
        torch.autocast("cpu", autocast, autocast is not None),
        torch.device("cpu"),
    ):
        yield


class Values:
    """Random tensors from a generator of their own."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, shape: Sequence[int], dtype: torch.dtype, spread: float = 1.0) -> Tensor:
        values = torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32)
        return (values * spread).to(dtype).requires_grad_()


def token_shape(like: Tensor) -> list[int]:
    """A few tokens, in as many dimensions as `like` has them, each with a size of its own."""
    return [*[1] * like.ndim, 2, 3, 5][4:]


def replica(module: nn.Module, stand_ins: Mapping[Any, Any]) -> nn.Module:
    """A copy without hooks, whose changes do not reach the module.

    `stand_ins` has what replaces some of the modules in it, and by their names its own tensors.
    """
    if module in stand_ins:
        return stand_ins[module]  # type: ignore[no-any-return]
    own = torch_private.own_tensors(module)
    if unknown := [name for name, x in own.items() if x is not None and name not in stand_ins]:
        raise Unfit(f"the kernel has no place for its {unknown[0]}")
    new = object.__new__(type(module))
    nn.Module.__init__(new)
    for name, value in vars(module).items():
        if not name.startswith(PREFIX) and name not in ("forward", "_compiled_call_impl"):
            vars(new).setdefault(
                name, copy.copy(value) if type(value) in (dict, list, set) else value
            )
    vars(new).update({name: stand_ins.get(name) for name in own}, training=module.training)
    inner = {key: x for key, x in stand_ins.items() if not isinstance(key, str)}
    for name, child in torch_private.children(module).items():
        torch_private.children(new)[name] = child if child is None else replica(child, inner)
    return new


def run(
    function: Callable[..., Any],
    *args: Any,
    numbers: list[float] | None = None,
    is_first: bool = False,
) -> Any:
    """Calls the model's own code, which must not store a tensor or change its module, a replica.

    `numbers` receives those that its operators are given. A probe's first run also traces it.
    """
    tensors = [x for x in torch_private.leaves(args) if isinstance(x, Tensor)]
    is_module = isinstance(function, nn.Module)
    code = functools.partial(own_forward(function), function) if is_module else function

    def state() -> Any:
        return [*map(torch_private.version, tensors), is_module and settings(function)]  # type: ignore[arg-type]

    before, mode, reason = state(), _OnlyAllowed([] if numbers is None else numbers), None
    try:
        result = _call(code, args, mode)
    except Exception as error:  # its traceback holds tensors too, so only its text is kept
        raised = f"it raised {type(error).__name__} on a probe"
        reason = str(error) if isinstance(error, Unfit) else raised
    if state() != before:
        raise Unfit("it writes to its input or to itself")
    if any(each() is not None for each in mode.made):
        warn_of_stored_tensor(getattr(function, "__name__", type(function).__name__))
        raise KeepsTensors("it stores a tensor outside itself")
    if reason is not None:
        raise Unfit(reason)
    if is_first:
        check_steady(code, *args)
    return result


def _call(function: Any, args: Sequence[Any], mode: _OnlyAllowed) -> Any:
    """It gets views and we take copies, so that nothing of ours holds what the mode has noted."""
    with mode:
        result = function(*torch_private.mapped(Tensor, lambda x: x[...], args))
    return torch_private.mapped(Tensor, Tensor.clone, result)


def error(found: Any, expected: Tensor) -> float:
    """The largest relative error of a row. It is infinite for NaN, or for another shape."""
    if type(found) is not Tensor or found.shape != expected.shape:
        return torch.inf
    gaps = (found.detach().double() - expected.detach()).norm(dim=-1)
    errors = gaps / expected.detach().norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).max())


def check_gradients(
    found: Tensor, expected: Tensor, inputs: Sequence[Tensor], tolerance: float
) -> None:
    """Both results were computed from `inputs`."""
    upstream = Values()(found.shape, found.dtype).detach().flip(-1)
    if not found.requires_grad:
        raise Unfit("its result has no gradient")
    mine = torch.autograd.grad(found, inputs, upstream, allow_unused=True, retain_graph=True)
    right = torch.autograd.grad(expected, inputs, upstream.double())
    for a, b in zip(mine, right, strict=True):
        if a is None or not error(a.flatten(), b.double().flatten()) <= tolerance:
            raise Unfit("its gradient differs from the kernel's")


class StandIn(nn.Module):
    """Takes the place of a module in a replica. It records its calls, and gives random values."""

    def __init__(self, output: Tensor, **attributes: Any) -> None:
        super().__init__()
        vars(self).update(attributes, _probed=([output], []))

    @property
    def output(self) -> list[Tensor]:
        return vars(self)["_probed"][0]  # type: ignore[no-any-return]

    @property
    def inputs(self) -> list[Tensor]:
        return vars(self)["_probed"][1]  # type: ignore[no-any-return]

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_meta:  # for `check_steady`
            return x.new_empty(*x.shape[:-1], self.output[0].shape[-1], dtype=self.output[0].dtype)
        self.inputs.append(_unseen(Tensor.clone, x))
        return self.output[0].clone()  # which the caller may write to


def is_copy(found: Any, source: Tensor) -> bool:
    """Whether it has the values of `source`, perhaps widened, and hands gradients back to it."""
    if error(found, source.double()) > 0:
        return False
    check_gradients(found, source.double(), [source], 0)
    return True
