"""Every formula passes a healthy result, and catches one that is negated, zeroed or doubled.

The cases come from every `helpers/*formula_cases.py`. Each may define any of the tables `DIRECT`,
`DIFFERENTIATED`, `NOT_COMPARED`, `EITHER_SIGN` and `IMITATIONS`.
"""

import contextlib
import importlib
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import formula_cases
from formula_cases import Problem, tiny
from suregrad._core import torch_private
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import RULES, Arguments
from suregrad.losses.signatures import LossOutputs, StatsOutputs
from suregrad.losses.soft.signatures import SoftOutputs
from suregrad.recurrent.operators import ForwardOutputs


def _collected(table):
    found = {}
    for file in sorted(Path(formula_cases.__file__).parent.glob("*formula_cases.py")):
        more = getattr(importlib.import_module(file.stem), table, {})
        assert not found.keys() & more.keys(), f"{file.name} repeats a name in {table}"
        found |= more
    return found


DIRECT, DIFFERENTIATED = _collected("DIRECT"), _collected("DIFFERENTIATED")
# Stand-ins for the kernels that only accelerators have, by name. They take the same arguments.
IMITATIONS = _collected("IMITATIONS")
EITHER_SIGN = _collected("EITHER_SIGN")  # outputs that are just as right when negated


def run_on_cpu(operation, args, kwargs):
    imitation = IMITATIONS.get(operation.overloadpacket.__name__)
    if imitation is None:
        return formula_cases.run_on_cpu(operation, args, kwargs)
    return imitation(*args, **kwargs)


def _backend_state(outputs):
    """It is in the backend's own layout, and shows in the gradients, which are compared."""
    return [place for place, name in enumerate(outputs._fields) if name.startswith("saved")]


# The outputs that the doctor does not compare, by their places.
NOT_COMPARED = {
    "suregrad::loss": _backend_state(LossOutputs),
    "suregrad::token_stats": _backend_state(StatsOutputs),
    "suregrad::soft": _backend_state(SoftOutputs),
    "suregrad::lstm": _backend_state(ForwardOutputs),
    "mkldnn_rnn_layer": [3],  # oneDNN's workspace
    # found_inf depends on every element of every gradient, and so on more than a sample.
    "_amp_foreach_non_finite_check_and_unscale": [1],
    **_collected("NOT_COMPARED"),
}


def formula_name(operation):
    name = operations.describe(operation).name
    known = f"{name}.{torch_private.schema(operation).overload_name}", name
    return next((each for each in known if each in RULES), None)


def torch_has(name):
    """Older versions lack some operations. Cases that are not named after one always run."""
    packet = name.partition(".")[0]
    spellings = packet, f"{packet}_", f"__{packet}__"
    return "::" in name or any(hasattr(torch.ops.aten, each) for each in spellings)


def spoilt(x):
    """Wrong versions of a result, by name. Only those that differ from it are kept."""
    if not x.numel():
        return {}
    if x.dtype == torch.bool:
        wrong = {"negated": ~x, "zeroed": x & False, "filled": x | True}
    else:
        wrong = {"negated": -x, "zeroed": torch.zeros_like(x), "doubled": x * 2}
        wrong = wrong if x.any() else {"filled": torch.ones_like(x)}
    return {name: each for name, each in wrong.items() if not torch.equal(each, x)}


class Call:
    """One call of an operation, which the doctor can be shown again with one output replaced."""

    def __init__(self, operation, args, kwargs):
        self.operation, self.checker = operation, Checker()
        self.before = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        self.result = run_on_cpu(operation, args, kwargs)
        self.returns_argument = any(self.result is x for x in (*args[:1], kwargs.get("out")))
        self.outputs = [
            torch.as_tensor(x).clone() for x in self._outputs(args, kwargs, self.result)
        ]

    def _outputs(self, args, kwargs, result):
        """What it returns, and then the other arguments that it changes."""
        about = operations.describe(self.operation)
        changed = {*about.written, *about.rule.writes}
        written = [x for key, x in Arguments(args, kwargs).tensors() if key in changed]
        return list({id(x): x for x in tree_leaves([result, written]) if x is not None}.values())

    def verdict(self, place=None, replacement=None):
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, self.before)
        finish = self.checker.begin(self.operation, Arguments(args, kwargs))
        if isinstance(self.result, (bool, int, float)):
            return finish(self.result if place is None else replacement.item())
        result = tree_map_only(torch.Tensor, torch.clone, self.result)
        if operations.describe(self.operation).written and self.returns_argument:
            result = kwargs.get("out", args[0])
        for number, output in enumerate(self._outputs(args, kwargs, result)):
            if isinstance(output, torch.Tensor):
                output.copy_(replacement if number == place else self.outputs[number])
        return finish(result)

    def _is_unused(self, place):
        """An unreduced loss's total weight, and the lengths that attention hands back."""
        name, (args, _) = formula_name(self.operation), self.before
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            return place == 1 and args[3] == 0
        if name.startswith("_scaled_dot_product"):
            return not isinstance(tree_leaves(self.result)[place], torch.Tensor)
        return False

    def _has_either_sign(self, place):
        """Draws that are symmetric about 0, as a layer's first weights are, have too."""
        name, x = formula_name(self.operation), self.outputs[place]
        is_symmetric = (
            name in ("uniform", "normal.") and x.float().mean().abs() < x.float().std() / 4
        )
        return is_symmetric or place in EITHER_SIGN.get(name, ())

    def failures(self):
        """The healthy result comes first and last, since the doctor's samples get thinner."""
        name = formula_name(self.operation)
        healthy = [self.verdict()]
        for place, output in enumerate(self.outputs):
            if place not in NOT_COMPARED.get(name, ()) and not self._is_unused(place):
                for how, wrong in spoilt(output).items():
                    if how == "negated" and self._has_either_sign(place):
                        healthy.append(self.verdict(place, wrong))
                    elif not self.verdict(place, wrong).mismatch:
                        yield f"{name}: output {place} passes when {how}"
        for verdict in (*healthy, self.verdict()):
            if verdict.mismatch or verdict.unverifiable or not verdict.compared:
                yield f"{name}: the healthy result gets {verdict}"


class Watching(torch_private.DispatchMode):
    """Notes the formulas that the calls have. With `spoils`, it also tries each call's formula."""

    def __init__(self, spoils):
        super().__init__()
        self.spoils, self.formulas, self.failures = spoils, set(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = formula_name(operation), kwargs or {}
        if name is None:
            return run_on_cpu(operation, args, kwargs)
        self.formulas.add(name)
        if not self.spoils:
            return run_on_cpu(operation, args, kwargs)
        call = Call(operation, args, kwargs)
        with torch_private.unobserved():
            self.failures += call.failures()
        return call.result


def run(name, problem, spoils):
    with Watching(spoils) as watching:
        with torch.inference_mode() if name in DIRECT else contextlib.nullcontext():
            results = (DIRECT | DIFFERENTIATED)[name](problem)
        if name not in DIRECT:
            outputs = [x for x in tree_leaves(results) if getattr(x, "requires_grad", False)]
            upstream = [problem.normal(x.numel()).view(x.shape).to(x.dtype) for x in outputs]
            torch.autograd.backward(outputs, upstream)
    return watching


CASES = [*filter(torch_has, DIRECT), *DIFFERENTIATED]


def test_every_formula_has_a_case():
    assert not DIRECT.keys() & DIFFERENTIATED.keys()
    reached = [run(name, tiny(torch.float32), spoils=False).formulas for name in CASES]
    assert set(filter(torch_has, RULES)) - set().union(*reached) == set()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_spoilt_result_is_caught_at_a_real_size(name, dtype):
    watching = run(name, Problem(dtype), spoils=True)
    assert watching.formulas
    assert not watching.failures, "\n".join(watching.failures)
