"""Other ways to run the same step, one of which may make a fault go away."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from suregrad._core import torch_private
from suregrad._core.argument_checks import HALVES
from suregrad._core.patching import patched
from suregrad.doctor.report import CURES, DOES_NOT_CURE, Finding, Report
from suregrad.doctor.trace.operations import OperationRecord
from suregrad.doctor.trace.record import Trace

FLOAT32, MATH_ATTENTION, NO_COMPILE, CPU = "float32", "math attention", "no compile", "the CPU"
CURABLE = "wrong_result", "non_finite", "compile_mismatch"
ONE_PROCESS = "cures: they are tried only in a single process"
_HOW = {
    FLOAT32: "train in float32",
    MATH_ATTENTION: 'use math attention (SDPBackend.MATH, or attn_implementation="eager")',
    NO_COMPILE: "do not use torch.compile",
    CPU: "run on the CPU",
}


class Trained(Protocol):
    model: nn.Module
    optimizers: list[Optimizer]


def _in_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu()
    named = isinstance(value, str) and value.partition(":")[0] in _accelerators()
    return torch.device("cpu") if named or isinstance(value, torch.device) else value


@functools.cache
def _accelerators() -> tuple[str, ...]:
    return "cuda", "xpu", "mps", "hpu", "xla", torch_private.plug_in_device()


class _Converting(TorchFunctionMode):
    """Converts what the model does not own: the batch, and dtypes or devices named in the code."""

    def __init__(
        self, convert: Callable[[Any], Any], methods: dict[Any, Any], replaced: dict[int, Any]
    ) -> None:
        super().__init__()
        self._convert, self._methods, self._replaced = convert, methods, replaced

    def argument(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.argument, value))
        return self._replaced[id(value)][1] if id(value) in self._replaced else self._convert(value)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = self._methods.get(function, function)
        kwargs = {name: self.argument(value) for name, value in (kwargs or {}).items()}
        return function(*self.argument(args), **kwargs)


def _replace_tensors(trained: Trained, convert: Callable[[Any], Any]) -> dict[int, Any]:
    """Gives the model and optimizers converted tensors. The snapshot brings the old ones back."""
    replaced: dict[int, Any] = {}

    def replacement(tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and id(tensor) not in replaced:
            new = convert(tensor.detach())
            if (new.dtype, new.device) == (tensor.dtype, tensor.device):
                return tensor
            is_parameter = isinstance(tensor, nn.Parameter)
            replaced[id(tensor)] = (
                tensor,
                nn.Parameter(new, tensor.requires_grad) if is_parameter else new,
            )
        return replaced[id(tensor)][1] if isinstance(tensor, Tensor) else tensor

    for module in trained.model.modules():
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in list(members(recurse=False, remove_duplicate=False)):
                setattr(module, name, replacement(tensor))
    for optimizer in trained.optimizers:
        for group in optimizer.param_groups:
            group["params"] = list(map(replacement, group["params"]))
        for parameter in list(optimizer.state):
            state = optimizer.state.pop(parameter)
            optimizer.state[replacement(parameter)] = {k: replacement(v) for k, v in state.items()}
    return replaced


@contextlib.contextmanager
def _converted(
    trained: Trained, convert: Callable[[Any], Any], methods: dict[Any, Any], compiled: bool
) -> Iterator[None]:
    replaced = _replace_tensors(trained, convert)
    converting = _Converting(convert, methods, replaced)

    def convert_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return converting.argument(args), {k: converting.argument(v) for k, v in kwargs.items()}

    # The compiler would trace the mode, and so compile a different program from the faulty one.
    # For compiled code, convert only the model's inputs.
    hook = torch_private.opaque_to_compiler(convert_inputs)
    with (
        trained.model.register_forward_pre_hook(hook, with_kwargs=True) if compiled else converting
    ):
        yield


@contextlib.contextmanager
def _float32(trained: Trained, devices: Collection[str], compiled: bool) -> Iterator[None]:
    switch = torch.set_autocast_enabled
    methods = {Tensor.half: Tensor.float, Tensor.bfloat16: Tensor.float}
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, devices):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(
            patched(torch, "set_autocast_enabled", lambda kind, on: switch(kind, False))
        )
        stack.enter_context(_converted(trained, _in_float32, methods, compiled))
        yield


def applicable(seen: OperationRecord) -> list[str]:
    """The cures that would change these operations."""
    applies = {
        FLOAT32: seen.dtypes.intersection(HALVES),
        MATH_ATTENTION: any(name.startswith("_scaled_dot_product") for name in seen.names),
        CPU: seen.devices - {"cpu", "meta"},  # deferred logits work out their shapes on meta
    }
    return [name for name, does in applies.items() if does]


def applied(
    name: str, trained: Trained, devices: Collection[str], compiled: bool
) -> contextlib.AbstractContextManager[Any]:
    """Steps inside run with this cure. `compiled`: they will run compiled code."""
    if name == FLOAT32:
        return _float32(trained, devices, compiled)
    if name == MATH_ATTENTION:
        attention: contextlib.AbstractContextManager[Any] = sdpa_kernel(SDPBackend.MATH)
        return attention
    methods = {Tensor.cuda: lambda tensor, *args, **kwargs: tensor}
    return _converted(trained, _on_cpu, methods, compiled)


def known_outcomes(trace: Trace, finding: Finding) -> dict[str, str]:
    """The traced steps ran eagerly, so they have shown what comes of not compiling."""
    if not trace.locator.saw_compiled_call:
        return {}
    return {NO_COMPILE: CURES if finding.kind == "compile_mismatch" else DOES_NOT_CURE}


def outcome(report: Report) -> str:
    """Of a cure, from the report of the steps that ran with it."""
    return DOES_NOT_CURE if any(x.kind in CURABLE for x in report.errors) else CURES


def record(finding: Finding, outcomes: dict[str, str]) -> None:
    finding.cures.update(outcomes)
    if ways := [_HOW[name] for name, each in outcomes.items() if each == CURES]:
        finding.fix = f"It goes away if you {', or if you '.join(ways)}. {finding.fix}"
