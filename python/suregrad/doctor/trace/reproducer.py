"""Saves a faulty call's inputs, with a script that shows the fault and needs only torch."""

import itertools
import os
import textwrap
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from suregrad._core.text import printable
from suregrad.doctor import host
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.check import Mismatch
from suregrad.doctor.reference.rules import Arguments, Unverifiable, written

_PREAMBLE = """\
{comment}
#
# Exit status 1 means that the fault shows. Seen with torch {version}.
import sys
from math import inf, nan  # noqa: F401
from pathlib import Path

import torch

# The tensors keep their strides, on which a fault may depend.
saved = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)


def tensor(number, device):
    given = saved[number]
    length = given.untyped_storage().nbytes() // given.element_size()
    memory = given.as_strided((length,), (1,)).to(device, copy=True)
    return memory.as_strided(given.shape, given.stride())


"""


class Script:
    """Turns arguments into source code, and collects their tensors for inputs.pt."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.devices: dict[int, torch.device] = {}  # by a copy's id: where its original was

    def source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if not host.has_data(value):
                raise Unverifiable("one of its tensors cannot be saved")
            device = self.devices.get(id(value), value.device)
            self.tensors.append(host.copy_with_strides(value))
            return f"tensor({len(self.tensors) - 1}, {str(device)!r})"
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if value is None or isinstance(value, torch.Generator):
            return "None"
        if isinstance(value, (bool, int, float, complex, str)):
            return repr(value)
        raise Unverifiable(f"it takes a {type(value).__name__}, which cannot be saved")


class Capture(Protocol):
    """A copy of all that is needed to make one call again."""

    def write(self, script: Script) -> str:
        """Source code that makes the call, and sets `faulty` to whether the fault shows."""


class OperationCapture:
    """Made before the call, when it copies only the arguments that the call will overwrite."""

    def __init__(self, operation: Any, given: Arguments) -> None:
        self._operation, self._devices = operation, dict[int, torch.device]()
        changed = operations.describe(operation).written
        self._given = given.mapped(lambda key, x: self._kept(x) if key in changed else x)
        self.mismatch: Mismatch | None = None

    def _kept(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._devices or not host.has_data(tensor):
            return tensor
        kept = host.copy_with_strides(tensor)
        self._devices[id(kept)] = tensor.device
        return kept

    def completed(self) -> "OperationCapture":
        """Copies the other arguments too, once the call may be needed."""
        self._given = self._given.mapped(lambda key, tensor: self._kept(tensor))
        return self

    def _test(self) -> str:
        mismatch = self.mismatch
        if mismatch is None:
            return (
                "floats = [x for x in results if torch.is_tensor(x) and x.is_floating_point()]\n"
                "faulty = not all(bool(x.cpu().isfinite().all()) for x in floats)\n"
                'print("The result is", "not finite." if faulty else "finite.")\n'
            )
        if mismatch.witness is None:
            if mismatch.expected_kind is None:
                raise Unverifiable("no single value shows the fault")
            return (
                f"wrong = results[{mismatch.item or mismatch.number}]\n"
                "found = str(wrong.dtype), list(wrong.shape)\n"
                f"expected = {mismatch.expected_kind!r}\n"
                'print("The result is", found, "and must be", expected)\n'
                "faulty = found != expected\n"
            )
        number, position, right, tolerance = mismatch.witness
        result = f"results[{number if mismatch.item is None else mismatch.item}]"
        if number < 0:
            item = "" if mismatch.item is None else f"[{mismatch.item}]"
            result = f"args[{written(number)}]{item}"
        return (
            f"found = torch.as_tensor({result}).cpu()[{tuple(position)!r}].item()\n"
            f"expected, tolerance = {right!r}, {tolerance!r}  # from float64\n"
            f'print("At {position} the result is", found, "and must be", expected)\n'
            "faulty = found != expected and not abs(found - expected) <= tolerance\n"
        )

    def write(self, script: Script) -> str:
        script.devices = self._devices
        kwargs = ", ".join(f"{k!r}: {script.source(v)}" for k, v in self._given.kwargs.items())
        return (
            f"args = {script.source(self._given.args)}\n"
            f"kwargs = {{{kwargs}}}\n"
            f"result = torch.ops.{self._operation}(*args, **kwargs)\n"
            "result = args[0] if result is None else result\n"
            "results = list(result) if isinstance(result, (list, tuple)) else [result]\n"
        ) + self._test()


def save(capture: Capture | None, folder: str | os.PathLike[str], message: str) -> Path:
    """Returns the script's path. If the folder holds one already, a subfolder is used."""
    if capture is None:
        raise Unverifiable("its kernel is out of the dispatcher's sight")
    script = Script()
    body = capture.write(script)
    choices = (Path(folder, f"fault-{n}") if n > 1 else Path(folder) for n in itertools.count(1))
    names = inputs, program = "inputs.pt", "reproduce.py"
    target = next(path for path in choices if not any((path / name).exists() for name in names))
    target.mkdir(parents=True, exist_ok=True)
    torch.save(script.tensors, target / inputs)
    comment = textwrap.fill(printable(message), 100, initial_indent="# ", subsequent_indent="# ")
    preamble = _PREAMBLE.format(comment=comment, version=torch.__version__)
    (target / program).write_text(f"{preamble}{body}sys.exit(int(faulty))\n", "utf-8")
    return target / program
