"""Over the operations that have a formula, a detour gives the kernel's results or is refused."""

import contextlib
import importlib
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import formula_cases
import suregrad
from suregrad._core import torch_private
from suregrad.doctor import host
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments


def _cases(table):
    files = sorted(Path(formula_cases.__file__).parent.glob("*formula_cases.py"))
    return [x for f in files for x in getattr(importlib.import_module(f.stem), table, {}).items()]


def _kinds(tree):
    tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [(x.dtype, x.shape) for x in tensors]


class Comparing(torch_private.DispatchMode):
    """Runs each new kind of call by the kernel, and on copies of its arguments by a detour."""

    def __init__(self, via):
        super().__init__()
        self.via, self.seen, self.compared, self.failures = via, set(), set(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        key = operation, *_kinds([args, kwargs])
        tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
        if key in self.seen or not all(map(host.has_data, tensors)):
            return operation(*args, **kwargs)
        self.seen.add(key)
        spare = Arguments(*tree_map_only(torch.Tensor, torch.clone, (args, kwargs)))
        result = operation(*args, **kwargs)
        with contextlib.suppress(ValueError), suregrad.detour(str(operation), self.via):
            self._compare(operation, spare, [result, args, kwargs])
        return result

    def _compare(self, operation, given, expected):
        judge = Checker().begin(operation, given)
        try:
            result = operation(*given.args, **given.kwargs)
        except Exception as error:
            if "Take another detour" not in str(error):
                self.failures.append(f"{operation} raised {error!r:.200}")
            return
        self.compared.add(operation)
        if mismatch := judge(result).mismatch:
            self.failures.append(f"{operation} {mismatch.description}")
        elif _kinds([result, *given]) != _kinds(expected):
            self.failures.append(f"{operation} gave {_kinds(result)}, not {_kinds(expected[0])}")
        elif not operations.describe(operation).random:
            self.failures += [f"{operation}: {x}" for x in _differences([result, *given], expected)]


def _differences(found, expected):
    pairs = zip(tree_leaves(found), tree_leaves(expected), strict=False)
    for place, (x, right) in enumerate(pairs):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x, right = (each.double().nan_to_num(7, 8, 9) for each in (x, right))
            if not (x - right).norm() <= 0.1 * right.norm() + 1e-3:
                yield f"value {place} is {(x - right).norm():.3g} from one of {right.norm():.3g}"


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("via", ["contiguous", "float32", "decomposition"])
def test_every_detour_gives_the_results_of_the_kernel(via, dtype):
    comparing, problem = Comparing(via), formula_cases.tiny(dtype)
    for table in ("DIRECT", "DIFFERENTIATED"):
        for _, case in _cases(table):
            # Some cases call operators that only an accelerator has, or only a newer torch.
            with comparing, contextlib.suppress(NotImplementedError, AttributeError):
                outputs = [x for x in tree_leaves(case(problem)) if getattr(x, "grad_fn", None)]
                torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])
    assert not comparing.failures, "\n".join(sorted(set(comparing.failures)))
    assert len(comparing.compared) > 60
