"""What is known of one module of the body, and the forward that acts on it."""

import functools
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import argument_checks, torch_private
from suregrad.fusion.subclass import PREFIX, Forward, is_overridden, own_forward

ATTRIBUTE = f"{PREFIX}layer"
DTYPES = torch.float32, torch.bfloat16, torch.float16
_FEW_TOKENS = 16
_MOST_PLANS = 16
_NO_SETTINGS = frozenset({*vars(nn.Module()), ATTRIBUTE, "_probed"} - {"training"})


class Unfit(Exception):
    """A module, or one call of it, is left to torch. The message completes "because ..."."""


class KeepsTensors(Unfit):
    """The module has put a probe's tensor somewhere outside itself."""


class Plan(Protocol):
    """What a probe has found a module to be."""

    @property
    def kernel(self) -> str: ...

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """Raises `Unfit`, before it has any effect, if this call has to be left to torch."""


Probe = Callable[[nn.Module, Tensor], Plan]  # the tensor is like the input, whose values it ignores


class Layer:
    def __init__(self, probe: Probe | None) -> None:
        """Without a probe, it is a module that only has calls within it intercepted."""
        self.probe = probe
        self.plans: dict[Hashable, Plan | str] = {}  # or the reason why there is none
        self.kernels: dict[str, None] = {}  # those of its last call, or else of its probe
        self.obstacle: str | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layer":
        """Without the plans, whose keys hold the original's attributes."""
        new = Layer(self.probe)
        new.kernels, new.obstacle = dict(self.kernels), self.obstacle
        return new

    def plan(self, module: nn.Module, x: Tensor) -> Plan:
        """For the module as it is now, and an input like x."""
        assert self.probe is not None
        key = settings(module), x.dtype, x.ndim, x.shape[-1], argument_checks.active_autocast("cpu")
        if (found := self.plans.get(key)) is None:
            try:
                found = self.probe(module, x)
            except Unfit as reason:
                found = str(reason)
            self.plans = {key: found} | (self.plans if len(self.plans) < _MOST_PLANS else {})
        if isinstance(found, str):
            raise Unfit(found)
        return found

    def note(self, kernel: str) -> None:
        self.kernels, self.obstacle = {kernel: None}, None


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get(ATTRIBUTE)


def _frozen(value: Any) -> Hashable:
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, dict):
        return tuple((key, _frozen(each)) for key, each in value.items()) if value else ()
    if isinstance(value, (list, tuple, set)):
        return tuple(map(_frozen, value))
    # A bound method compares its object by identity, and keeps another from taking its address.
    return MethodType(id, value)


def settings(module: nn.Module) -> Hashable:
    """All that a module's forward may depend on, but for values and the inside of other objects."""
    own = [_frozen(x) for name, x in vars(module).items() if name not in _NO_SETTINGS]
    tensors = map(_frozen, torch_private.own_tensors(module).values())
    children = torch_private.children(module).values()
    inner = (id(x) if x is None or layer_of(x) else settings(x) for x in children)
    code: Any = type(module), own_forward(module), F.linear
    return *code, *own, *tensors, *inner


def on_device(tensor: Tensor) -> str:
    return f"it is on {tensor.device.type}, where layers are left to the vendor's library"


def check_tensors(tensors: Iterable[Any]) -> None:
    for each in tensors:
        if each is None:
            continue
        if not isinstance(each, Tensor) or not torch_private.has_only_values(each):
            raise Unfit(
                f"it has a {type(each).__name__} that is sharded, quantised or being traced"
            )
        if not each.is_cpu:
            raise Unfit(on_device(each))
        if each.dtype not in DTYPES or each.layout != torch.strided or each.is_nested:
            raise Unfit(f"the kernels take no sparse or nested tensor, and no {each.dtype}")


def check_unobserved(modules: Iterable[nn.Module]) -> None:
    """A kernel that does the work of these modules would skip their hooks and wrappers."""
    for each in modules:
        if torch_private.is_observed(each) or "forward" in vars(each):
            raise Unfit(f"the {type(each).__name__} in it has hooks, so its parts are fused singly")
        if is_overridden(each):
            raise Unfit(
                f"the {type(each).__name__} in it is wrapped, so its parts are fused singly"
            )


def _run(layer: Layer, module: nn.Module, given: list[Any]) -> Tensor | None:
    if len(given) != 1 or not isinstance(x := given[0], Tensor):
        raise Unfit("it is given something other than one tensor")
    check_tensors([x])
    if x.ndim < 2 or not x.numel() or is_too_few(x.numel() // x.shape[-1]):
        return None
    plan = layer.plan(module, x)
    result = plan.run(module, x)
    layer.note(plan.kernel)
    return result


def is_too_few(tokens: int) -> bool:
    """Whether torch is as quick. A reentrant checkpoint must compute the same both times."""
    return tokens < _FEW_TOKENS and not (
        torch.is_grad_enabled() or torch_private.in_function_forward()
    )


class OwnMode(torch.overrides.TorchFunctionMode):
    """The base of the modes that a fused layer need not show its calls to."""


def attempt(layer: Layer, run: Callable[[], Any]) -> Any:
    """The result of `run`, or None once the reason has been noted why there is none."""
    try:
        if mode := torch_private.other_function_mode(OwnMode):
            raise Unfit(f"a {type(mode).__name__} is watching torch's functions")
        if torch_private.is_transforming():
            raise Unfit("it runs under a transform of torch.func")
        with torch_private.function_modes_off():
            return run()
    except Unfit as reason:
        layer.obstacle = str(reason)
        return None


def fused_forward(original: Forward) -> Forward:
    @functools.wraps(original)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (layer := layer_of(module)):
            result = attempt(layer, lambda: _run(layer, module, [*args, *kwargs.values()]))
            if result is not None:
                return result
        return own_forward(module)(module, *args, **kwargs)

    return forward
