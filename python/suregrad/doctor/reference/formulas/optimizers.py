"""Fused optimizer steps, clipping and loss scaling, for one parameter each."""

import functools
from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas.elementwise import compare, lerp, power, sqrt
from suregrad.doctor.reference.rules import elementwise, reducing, rule, written
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Axes, Value, joined, lift, sum_unit, total

_PIECE = 1 << 18


def _skips(options: dict[str, Any]) -> bool:
    return options.get("found_inf") is not None and bool(options["found_inf"].value.any())


def _unscaled(gradient: Value, options: dict[str, Any]) -> Value:
    """The kernels write this back to the gradient."""
    return gradient if options.get("grad_scale") is None else gradient / options["grad_scale"]


def _descent(gradient: Value, options: dict[str, Any]) -> Value:
    return -gradient if options["maximize"] else gradient


def _adam(decoupled: bool, x: Value, gradient: Value, *state: Any, **options: Any) -> Any:
    if _skips(options):
        return x
    first, second, largest, step = state
    beta1, beta2, rate, decay = (options[name] for name in ("beta1", "beta2", "lr", "weight_decay"))
    unscaled = _unscaled(gradient, options)
    gradient = _descent(unscaled, options)
    if decay and decoupled:
        x = x - lift(rate) * decay * x
    elif decay:
        gradient = gradient + decay * x
    first = lerp(first, gradient, 1 - beta1)
    second = beta2 * second + (1 - beta2) * gradient * gradient
    found = {written(1): unscaled, written(2): first, written(3): second}
    if options["amsgrad"]:
        second = found[written(4)] = compare(np.maximum, largest, second)
    # Devices take these powers in float32, which costs digits while they are close to 1.
    bias1, bias2 = (Value(1 - beta**step.value, 2.0**-22 * step.value) for beta in (beta1, beta2))
    found[0] = x - lift(rate) / bias1 * first / (sqrt(second) / sqrt(bias2) + options["eps"])
    return found


rule("_fused_adam", elementwise)(functools.partial(_adam, False))
rule("_fused_adamw", elementwise)(functools.partial(_adam, True))


@rule("_fused_sgd", elementwise)
def _sgd(x: Value, gradient: Value, velocity: Value | None, **options: Any) -> Any:
    if _skips(options):
        return x
    unscaled = _unscaled(gradient, options)
    gradient = _descent(unscaled, options) + options["weight_decay"] * x
    momentum = options["momentum"]
    if velocity is None:
        return {0: x - gradient * options["lr"], written(1): unscaled}
    if options["is_first_step"]:
        velocity = gradient
    else:
        velocity = momentum * velocity + (1 - options["dampening"]) * gradient
    direction = gradient + momentum * velocity if options["nesterov"] else velocity
    return {0: x - direction * options["lr"], written(1): unscaled, written(2): velocity}


@rule("_fused_adagrad", elementwise)
def _adagrad(x: Value, gradient: Value, squares: Value, step: Value, **options: Any) -> Any:
    if _skips(options):
        return x
    unscaled = _unscaled(gradient, options)
    gradient = _descent(unscaled, options) + options["weight_decay"] * x
    squares = squares + gradient * gradient
    rate = lift(options["lr"]) / (1 + Value(step.value - 1) * options["lr_decay"])
    x = x - rate * gradient / (sqrt(squares) + options["eps"])
    return {0: x, written(1): unscaled, written(2): squares, written(3): step}


@rule("linalg__powsum", reducing(2))
def _sum_of_powers(
    x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    """A rank's part of a norm, when sharded gradients are clipped."""
    return total(power(abs(x), ord), dim, keepdim)


@rule("_foreach_powsum", lambda given: [Split({}, {0: ()}, bounded=True)])
def _whole_sum_of_powers(x: Value, ord: float = 2, dtype: Any = None) -> Value:
    """A piece at a time, since a gradient may be huge."""
    flat = x.reshape(-1)
    starts = range(0, max(flat.shape[0], 1), _PIECE)
    sums = joined(np.stack, [_sum_of_powers(flat[at : at + _PIECE], ord) for at in starts])
    result = total(sums)
    return result.loosened(sum_unit(flat.shape[0]) * result.value)


@rule("_amp_foreach_non_finite_check_and_unscale", elementwise)
def _unscale(gradient: Value, found_inf: Value, inverse_scale: Value) -> Value:
    return gradient * inverse_scale.reshape()


@rule("_amp_update_scale")
def _update_scale(scale: Value, streak: Value, found_inf: Value, *settings: Any) -> Any:
    growth, backoff, interval = settings
    if found_inf.value.any():
        return {0: scale * float(backoff), written(1): Value(0)}
    if streak.value.item() + 1 == interval:
        return {0: scale * growth, written(1): Value(0)}
    return {0: scale, written(1): streak + 1}
