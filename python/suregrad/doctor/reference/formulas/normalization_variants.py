"""Weight normalisation, and batch normalisation as exported graphs spell it."""

import dataclasses
from typing import Any

from suregrad.doctor.reference.formulas import normalization  # noqa: F401 (fills RULES)
from suregrad.doctor.reference.formulas.elementwise import sqrt
from suregrad.doctor.reference.rules import RULES, Arguments, alike, axes_for, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, rounded, total

_batch_norm = RULES["native_batch_norm"]
RULES["_native_batch_norm_legit."] = _batch_norm
RULES["_batch_norm_with_update"] = dataclasses.replace(
    _batch_norm, formula=lambda *args: _batch_norm.formula(*args[:5], True, *args[5:])
)


def _kept_dimension(dim_at: int, given: Arguments) -> list[Split]:
    x = given.args[0]
    others = [dim for dim in range(x.ndim) if dim != given.get(dim_at, "dim", 0) % x.ndim]
    same_rank = all(each.ndim == x.ndim for _, each in given.tensors())
    return alike(given, axes_for(x.shape, others)) if same_rank else []


def _across(terms: Value, dim: int) -> Value:
    others = [each for each in range(terms.ndim) if each != dim % terms.ndim]
    return total(terms, others, keep=True) if others else terms


@rule("_weight_norm_interface", lambda given: _kept_dimension(2, given))
def _weight_norm(v: Value, g: Value, dim: int = 0) -> list[Value]:
    norms = sqrt(_across(v * v, dim))
    return [v * g.reshape(*norms.shape) / norms, norms.reshape(*g.shape)]


@rule("_weight_norm_interface_backward", lambda given: _kept_dimension(4, given))
def _weight_norm_backward(upstream: Value, v: Value, g: Value, norms: Value, dim: int) -> Any:
    along = _across(upstream * v, dim)
    norms = rounded(norms.value.reshape(along.shape))
    to_v = g.reshape(*along.shape) / norms * (upstream - v * along / (norms * norms))
    return to_v, (along / norms).reshape(*g.shape)
