"""Runs a loss on a backend and compares it, value and gradients, with the oracle."""

import contextlib
import gc
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

import oracle
import suregrad

LOSS_TOLERANCE = 2e-5
GRADIENT_TOLERANCE = {
    torch.float32: 2e-5,
    torch.bfloat16: 0.004,
    torch.float16: 0.0006,
    torch.float64: 1e-10,
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
needs_python_devices = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device in Python",
)


@dataclass(frozen=True)
class Runner:
    backend: str
    isa: str = ""
    device: str = "cpu"
    group: int = 0  # the size of a work-group, for the GPU kernels on PoCL
    imitated: bool = False  # on the CPU, but with a GPU's plans and 16-bit products

    def __str__(self):
        if self.imitated:
            return f"{self.backend}-imitated"
        return f"{self.backend}-{f'pocl{self.group}' if self.group else self.isa or self.device}"

    @property
    def is_accelerator(self):
        return self.imitated or self.group > 0 or self.device != "cpu"

    def call(self, function, *arguments, **options):
        """Calls a suregrad function on this runner's device, and brings the result back."""
        arguments = [self.move(argument) for argument in arguments]
        options = {name: self.move(value) for name, value in options.items()}
        result = function(*arguments, **options, backend=self.backend)
        if isinstance(result, tuple):
            return type(result)(*(part.cpu() for part in result))
        return result.cpu()

    def autocast(self, dtype):
        return (
            contextlib.nullcontext() if dtype is None else torch.autocast(self.device, dtype=dtype)
        )

    def move(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def loss(self, *arguments, **options):
        return self.call(suregrad.linear_cross_entropy, *arguments, **options)

    def least_budget(self, *arguments, function=suregrad.linear_cross_entropy, **options):
        if self.backend == "reference":
            return 1
        with pytest.raises(ValueError, match="least that would do") as caught:
            self.call(function, *arguments, **{**options, "memory_budget": 1})
        return int(re.search(r"least that would do is (\d+)", str(caught.value))[1])


NATIVE_RUNNERS = [Runner("native", isa) for isa in suregrad.backend_info()["available_isas"]]
if os.environ.get("SUREGRAD_TEST_ONE_ISA"):
    del NATIVE_RUNNERS[1:]
ALL_RUNNERS = [
    *NATIVE_RUNNERS,
    Runner("reference"),
    Runner("portable"),
    Runner("portable", imitated=True),
]
if torch.cuda.is_available():
    ALL_RUNNERS.append(Runner("portable", device="cuda"))
if "gpu" in suregrad.backend_info()["backends"]:
    ALL_RUNNERS.append(Runner("gpu", device="cuda"))
if os.environ.get("SUREGRAD_TEST_POCL"):
    ALL_RUNNERS += [Runner("gpu", group=group) for group in (32, 64, 256)]
MAIN_RUNNERS = [x for x in ALL_RUNNERS if x not in NATIVE_RUNNERS[1:] and x.group in (0, 64)]


def run(*command, **keywords):
    """Runs a program that must succeed, and returns what it printed."""
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_python(*arguments, **keywords):
    """The program can import these helpers, unless it is given an environment of its own."""
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    keywords.setdefault("env", {**os.environ, "PYTHONPATH": os.pathsep.join(path)})
    return run(sys.executable, *arguments, **keywords)


def random_problem(tokens, hidden, vocab, dtype=torch.float32, spread=2.0):
    """Hidden states and a head that require grad, and labels. `spread` is the logits' deviation."""
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    input = torch.randn((*leading, hidden)).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, hidden) * spread / hidden**0.5).to(dtype).requires_grad_()
    return input, weight, torch.randint(vocab, leading)


def at_an_odd_address(tensor):
    """As transformers maps a weight from a safetensors file whose header is not padded."""
    memory = bytearray(b"\0" + tensor.detach().contiguous().view(torch.uint8).numpy().tobytes())
    odd = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    return odd.requires_grad_(tensor.requires_grad)


def assert_close(actual, expected, tolerance, what="result", floor=0.0):
    """Relative L2 error. NaN fails. `floor` is the least norm that it is measured against."""
    assert actual is not None, f"{what} is missing"
    assert actual.shape == expected.shape, what
    error = (actual.detach().cpu().double() - expected.detach().double()).norm().item()
    size = max(expected.detach().double().norm().item(), floor)
    assert error <= tolerance * size, f"{what}: error {error:.3g} against a norm of {size:.3g}"


def in_float64(tensor, round_to=None):
    if tensor is None:
        return None
    rounded = tensor.detach().to(round_to or tensor.dtype)
    return rounded.double().requires_grad_(tensor.requires_grad)


def gradients_of(result, operands, upstream=None, **keywords):
    wanted = {name: x for name, x in operands.items() if x is not None and x.requires_grad}
    if not wanted:
        return {}
    upstream = torch.ones_like(result) if upstream is None else upstream.to(result.dtype)
    found = torch.autograd.grad(result, list(wanted.values()), upstream, **keywords)
    return dict(zip(wanted, found, strict=True))


def check(runner, function, exact_function, *, upstream=None, autocast=None, **arguments):
    """Asserts that the result and every gradient match float64, and returns them."""
    heads = [
        "input",
        "linear_weight",
        "linear_bias",
        "teacher_input",
        "teacher_weight",
        "teacher_bias",
    ]
    exact = {name: in_float64(x, autocast) if name in heads else x for name, x in arguments.items()}
    names = [name for name in heads[:3] if name in arguments]
    if "target" in arguments and arguments["target"].is_floating_point():
        exact["target"], names = in_float64(arguments["target"]), [*names, "target"]
    with runner.autocast(autocast):
        result = runner.call(function, **arguments)
    expected, dtype = exact_function(**exact), arguments["input"].dtype
    assert result.dtype == torch.promote_types(dtype, torch.float32)
    assert_close(result, expected, min(LOSS_TOLERANCE, GRADIENT_TOLERANCE[dtype]), "loss")

    gradients = gradients_of(result, {name: arguments[name] for name in names}, upstream)
    for name, wanted in gradients_of(expected, {x: exact[x] for x in names}, upstream).items():
        dtype = arguments[name].dtype
        assert gradients[name].dtype == dtype
        tolerance = max(GRADIENT_TOLERANCE[dtype], GRADIENT_TOLERANCE[autocast or dtype])
        assert_close(gradients[name], wanted, tolerance, f"gradient of {name}")
    return result, gradients


def check_loss(runner, input, linear_weight, target, **options):
    exact = oracle.linear_cross_entropy
    if target.is_floating_point():
        exact = oracle.cross_entropy_of_probabilities
    operands = {"input": input, "linear_weight": linear_weight, "target": target}
    return check(runner, suregrad.linear_cross_entropy, exact, **operands, **options)
