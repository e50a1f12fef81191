"""Runs one call of a custom autograd Function again, here or in a saved script."""

import contextlib
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import host, scan
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.replay.finite_differences import Disagreement, SlopeTest
from suregrad.doctor.trace.randomness import RandomState
from suregrad.doctor.trace.reproducer import Script

_LARGEST_INPUT = 1 << 27


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and host.is_readable(value)


def float_copies(values: Sequence[Any]) -> list[Tensor | None]:
    with torch_private.unobserved():
        return [host.copy(each) if is_float(each) else None for each in values]


class Recording:
    """Made before a call's forward. Its `outputs` and `upstream` gradients are filled in later."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self._kwargs = function, list(args), kwargs
        self.outputs: list[Tensor | None] = []
        self.upstream: list[Tensor | None] = []
        tensors = {position: x for position, x in enumerate(args) if isinstance(x, Tensor)}
        kind = next(iter(tensors.values())).device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self._autocast = (kind, torch.get_autocast_dtype(kind)) if autocast else None
        with torch_private.unobserved():
            self.devices = {position: x.device for position, x in tensors.items()}
            self._needs_grad = {position for position, x in tensors.items() if x.requires_grad}
            if not all(map(host.has_data, tensors.values())):
                raise Unverifiable("it has a tensor that cannot be read")
            if any(tensors[position].numel() > _LARGEST_INPUT for position in self._needs_grad):
                raise Unverifiable("it is too large for finite differences")
            # A parameter is not copied. It keeps its value until backward, and it may carry
            # attributes that forward needs.
            for position, x in tensors.items():
                self.args[position] = (
                    x if isinstance(x, nn.Parameter) else host.copy_with_strides(x)
                )
            self._random = RandomState(self.devices.values())

    def _argument(self, position: int, replacement: Tensor | None) -> Any:
        given, device = self.args[position], self.devices.get(position)
        if device is None:
            return torch_private.without_mode_key(given)
        if replacement is None and isinstance(given, nn.Parameter):
            return given
        fresh = host.copy_with_strides(given, device)
        if replacement is not None:
            overlaps = 0 in given.stride()
            fresh = replacement.to(device, copy=True) if overlaps else fresh.copy_(replacement)
        return fresh.requires_grad_(position in self._needs_grad)

    def _with_gradient(self, values: Sequence[Any]) -> list[Any]:
        """Of one value for each output, those whose output got an upstream gradient."""
        rows = zip(values, self.upstream, self.outputs, strict=True)
        return [value for value, u, y in rows if u is not None and y is not None]

    def rerun(self, position: int = -1, replacement: Tensor | None = None) -> list[host.Array]:
        """The outputs that have a gradient, with one argument replaced and the same randomness."""
        positions = range(len(self.args))
        args = [self._argument(at, replacement if at == position else None) for at in positions]
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(RandomState(self.devices.values()).restore)
                self._random.restore()
                if self._autocast:
                    stack.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
                result = self.function.apply(*args, **self._kwargs)
        except Exception as error:
            raise Unverifiable(f"its forward cannot be run again ({first_line(error)})") from error
        outputs = result if isinstance(result, tuple) else (result,)
        return list(map(host.values, self._with_gradient(outputs)))

    def slope_test(self) -> SlopeTest | None:
        """None if the upstream gradients are all zero or not finite, so that nothing can show."""
        upstream = self._with_gradient(self.upstream)
        summaries = list(map(scan.scan, upstream))
        if all(each.all_zero for each in summaries) or not all(each.finite for each in summaries):
            return None
        held: list[Any] = [*self.args, *self.outputs]
        dtypes = [x.dtype for x in held if is_float(x)]
        dtypes += [self._autocast[1]] if self._autocast else []
        outputs, epsilon = self.rerun(), max(torch.finfo(dtype).eps for dtype in dtypes)
        for again, output in zip(outputs, self._with_gradient(self.outputs), strict=True):
            found = scan.scan(output, torch.from_numpy(again))
            if not found.error_norm <= 4 * epsilon * found.norm:
                raise Unverifiable("its forward gives another result when it is run again")
        return SlopeTest(list(map(host.values, upstream)), outputs, epsilon)


class FunctionCapture:
    """Writes a reproducer that measures the same slope as the one that disagreed."""

    def __init__(self, recording: Recording, position: int, found: Disagreement) -> None:
        self._recording, self._position, self._found = recording, position, found
        # Parameters are copied now, before the optimizer changes them.
        args = recording.args
        self._args = [host.copy_with_strides(x) if isinstance(x, Tensor) else x for x in args]

    def write(self, script: Script) -> str:
        recording, found, function = self._recording, self._found, self._recording.function
        module, name = function.__module__, function.__name__
        if module == "__main__" or not function.__qualname__.isidentifier():
            source = f"# Paste the definition of {name} here.\n"
        else:
            name = function.__qualname__
            source = f"from {module} import {name}  # noqa: E402\n"
        script.devices = {id(self._args[at]): device for at, device in recording.devices.items()}
        for tensor in (*recording.upstream, *found.ends):
            script.devices[id(tensor)] = recording.devices[self._position]
        return source + textwrap.dedent(f"""
            upstream = {script.source(recording.upstream)}
            above, below = {script.source(found.ends)}


            def weighted_sum(replacement=None):
                args = {script.source(self._args)}
                if replacement is not None:
                    args[{self._position}] = replacement
                x = args[{self._position}].requires_grad_()
                torch.manual_seed(0)
                result = {name}.apply(*args)
                pairs = zip(upstream, result if isinstance(result, tuple) else [result])
                return x, sum((u * y).cpu().double().sum() for u, y in pairs if u is not None)


            x, total = weighted_sum()
            total.backward()
            moved = (above.cpu().double() - below.cpu().double()) / {2 * found.step!r}
            claimed = 0.0 if x.grad is None else float((x.grad.cpu() * moved).sum())
            measured = (weighted_sum(above)[1] - weighted_sum(below)[1]).item() / {2 * found.step!r}
            print("Backward gives a slope of", claimed, "and finite differences", measured)
            faulty = not abs(claimed - measured) <= {found.tolerance!r}
            """)
