"""The steps of `SyncBatchNorm`, between which the ranks exchange their statistics."""

from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas.elementwise import lerp, rsqrt
from suregrad.doctor.reference.formulas.normalization import affine, centred, per_channel
from suregrad.doctor.reference.formulas.reductions import moments
from suregrad.doctor.reference.rules import Arguments, Splitter, rule, written
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, precision, total


def _channels(gives_image: bool, counts_at: int | None = None) -> Splitter:
    def splits(given: Arguments) -> list[Split]:
        channel = Axis(given.args[0].shape[1])
        image = [channel, *[None] * (given.args[0].ndim - 2)]
        tensors = [(key, x) for key, x in given.tensors() if key != counts_at]
        axes = {key: image if x.ndim > 1 else [channel] for key, x in tensors}
        return [Split(axes, dict.fromkeys(range(4), image if gives_image else (channel,)))]

    return splits


def _other_dims(x: Value) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@rule("batch_norm_stats", _channels(False))
def _statistics(x: Value, eps: float) -> list[Value]:
    centre, variance = moments(x, _other_dims(x))
    return [centre.reshape(-1), rsqrt(variance + eps).reshape(-1)]


def _all_channels(given: Arguments) -> list[Split]:
    return [Split({}, dict.fromkeys((0, 1, written(3), written(4)), ()))]


@rule(
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    _all_channels,
    writes=(3, 4),
    barely_read=(0,),
)
def _gathered(x: Value, centres: Value, rstds: Value, *rest: Any) -> dict[int, Value]:
    """`centres` and `rstds` are [rank, channel]."""
    old_mean, old_variance, momentum, eps, counts = rest
    counts = counts.value if isinstance(counts, Value) else np.full(centres.shape[0], counts)
    centres, rstds, counts = centres[counts > 0], rstds[counts > 0], counts[counts > 0]
    shares = Value(counts[:, None] / counts.sum())
    centre = total(centres * shares, 0)
    offsets = centres - centre
    variance = total((1 / (rstds * rstds) - eps + offsets * offsets) * shares, 0)
    # Kernels merge the ranks one by one, so each running mean's rounding enters the variance.
    variance = variance.loosened(precision().wide / 8 * np.square(centre.value))
    found = {0: centre, 1: rsqrt(variance + eps)}
    if old_mean is not None:
        found[written(3)] = lerp(old_mean, centre, momentum)
    if old_variance is not None:
        unbiased = variance * (Value(counts.sum()) / Value(counts.sum() - 1))
        found[written(4)] = lerp(old_variance, unbiased, momentum)
    return found


@rule("batch_norm_elemt", _channels(True))
def _normalized(x: Value, *rest: Any) -> Value:
    weight, bias, centre, rstd = per_channel(x, *rest[:4])
    return affine(centred(x, centre) * rstd, weight, bias)


@rule("batch_norm_backward_reduce", _channels(False))
def _sums(upstream: Value, x: Value, centre: Value, rstd: Value, *rest: Any) -> list[Value | None]:
    plain = total(upstream, _other_dims(x))
    weighted = total(upstream * centred(x, *per_channel(x, centre)), _other_dims(x))
    _, for_input, for_weight, for_bias = rest
    found = plain, weighted, weighted * rstd, plain
    mask = for_input, for_input, for_weight, for_bias
    return [each if needed else None for each, needed in zip(found, mask, strict=True)]


@rule("batch_norm_backward_elemt", _channels(True, counts_at=7))
def _input_gradient(upstream: Value, x: Value, *rest: Any) -> Value:
    centre, rstd, weight, plain, weighted = per_channel(x, *rest[:5])
    count = Value(rest[5].value.sum()).as_float()
    along_input = centred(x, centre) * (rstd * rstd * weighted / count)
    return affine((upstream - plain / count - along_input) * rstd, weight, None)
