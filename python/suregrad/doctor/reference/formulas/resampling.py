"""Interpolation and padding, which are sparse linear maps along each spatial dimension.

Backward applies the transposed maps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Unverifiable, planes, rule
from suregrad.doctor.reference.running_sums import RunningSum, Tally, by_target, relative_error
from suregrad.doctor.reference.values import Value, precision, rounded


class _Map(NamedTuple):
    """The nonzero entries of a matrix. `doubts` say how far a healthy kernel's weights may be."""

    targets: Array
    sources: Array
    weights: Array
    doubts: Array

    @classmethod
    def of(cls, sources: Array, variants: Sequence[Array], rounding: Any = 0.0) -> "_Map":
        """From tables with a row for each target. Any of the variants' weights is healthy."""
        weights = variants[0]
        doubts = np.abs(np.stack(variants) - weights).max(0) + rounding
        kept = np.nonzero((weights != 0) | (doubts != 0))
        return cls(kept[0], sources[kept], weights[kept], doubts[kept])

    def transposed(self) -> "_Map":
        order = np.argsort(self.sources, kind="stable")
        return _Map(*(x[order] for x in (self.sources, self.targets, self.weights, self.doubts)))

    def apply(self, array: Array, weights: Array, dim: int, size: int) -> Array:
        array = np.moveaxis(array, dim, -1)
        result = np.zeros((*array.shape[:-1], size))
        reached, starts = np.unique(self.targets, return_index=True)
        result[..., reached] = np.add.reduceat(array[..., self.sources] * weights, starts, -1)
        return np.moveaxis(result, -1, dim)


def _mapped(x: Value, maps: Sequence[_Map], sizes: Sequence[int]) -> Value:
    """x after one map for each of its last dimensions."""

    def apply(array: Array, weights: Callable[[_Map], Array]) -> Array:
        for dim, each in enumerate(maps, -len(maps)):
            array = each.apply(array, weights(each), dim, sizes[dim])
        return array

    def replay() -> Tally:
        sources, targets, weights = (
            np.ix_(*(getattr(each, part) for each in maps))
            for part in ("sources", "targets", "weights")
        )
        positions = np.arange(value.size).reshape(value.shape)[(..., *targets)]
        terms = x.value[(..., *sources)] * math.prod(weights)
        return by_target(terms, positions, np.zeros(value.shape))

    value, magnitudes = apply(x.value, lambda each: each.weights), np.abs(x.value)
    size = apply(magnitudes, lambda each: np.abs(each.weights))
    noise = np.abs(apply(magnitudes + x.error, lambda m: np.abs(m.weights) + m.doubts) - size)
    counts = (np.bincount(m.targets, minlength=n) for m, n in zip(maps, sizes, strict=True))
    drift = relative_error(math.prod(np.ix_(*counts)))
    norm = np.sqrt(apply(np.square(x.value), lambda each: np.square(each.weights)))
    error = noise + drift * (np.abs(value) + norm + noise)
    return RunningSum(rounded(value, error), replay, noise)


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys's kernel."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0.0))


def _lanczos(distance: Array) -> Array:
    return np.where(np.abs(distance) < 3, np.sinc(distance) * np.sinc(distance / 3), 0.0)


def _window(centres: Sequence[Array], reach: float) -> Array:
    """For each target, the positions that lie within reach of any of its centres."""
    first, last = np.ceil(np.min(centres, 0) - reach), np.floor(np.max(centres, 0) + reach)
    places: Array = (first[:, None] + np.arange((last - first).max() + 1)).astype(np.int64)
    return places


def _nearest(shift: float, source: int, target: int, scale: float | None, align: bool) -> _Map:
    """Kernels round the ratio of the sizes in several ways, and that can decide the neighbour."""
    places, single = np.arange(target) + shift, np.float32
    ratio = 1 / scale if scale else source / target
    centres = [
        places.astype(single) * single(ratio),
        places * float(single(ratio)),
        places * ratio if scale else places * source / target,
    ]
    if target in (source, 2 * source):  # shortcuts that ignore the scale
        centres.append(places * source / target)
    # CUDA's backward goes the other way, from each source to the first target that reads it.
    firsts = np.ceil(np.arange(source, dtype=single) * single(scale or target / source) - shift)
    centres.append(np.searchsorted(firsts, np.arange(target), "right") - 1)
    chosen = [np.minimum(np.floor(each), source - 1) for each in centres]
    sources = _window(chosen, 0)
    return _Map.of(sources, [(sources == each[:, None]) * 1.0 for each in chosen])


@dataclass(frozen=True)
class _Filter:
    kernel: Callable[[Array], Array]
    reach: int
    antialias: bool = False

    def __call__(self, source: int, target: int, scale: float | None, align: bool) -> _Map:
        places, now = np.arange(target), precision()
        ratio = 1 / scale if scale else source / target
        if align:
            ratio = (source - 1) / (target - 1) if target > 1 else 0.0
        centre = places * ratio if align and not self.antialias else (places + 0.5) * ratio - 0.5
        # The CPU takes the centre's floor in float32, even for a float64 tensor.
        doubt = 2.0**-21 * (np.abs(centre) + 1) + now.unit / 8
        centres = [centre, centre - doubt, centre + doubt, *([places] * (source == target))]
        width = max(ratio, 1.0) if self.antialias else 1.0
        sources = _window(centres, self.reach * width)
        variants = [self.kernel((sources - each[:, None]) / width) for each in centres]
        if self.antialias:
            variants = [each * (sources >= 0) * (sources < source) for each in variants]
            variants = [each / each.sum(1, keepdims=True) for each in variants]
        rounding = now.unit / (4 * width) * np.any(variants, 0)
        return _Map.of(np.clip(sources, 0, source - 1), variants, rounding)


def _register_interpolation(name: str, dims: int, map_for: Callable[..., _Map]) -> None:
    def maps(sources: Sequence[int], targets: Sequence[int], options: Sequence[Any]) -> list[_Map]:
        align, *scales = options if isinstance(map_for, _Filter) else (False, *options)
        scales = [x if x and x > 0 else None for x in (*scales, *[None] * dims)]
        return [map_for(*each, align) for each in zip(sources, targets, scales, strict=False)]

    def forward(x: Value, size: Sequence[int], *options: Any) -> Value:
        if not x.is_float and isinstance(map_for, _Filter):
            raise Unverifiable("it has no reference for integers, which each device rounds its way")
        found = _mapped(x, maps(x.shape[-dims:], size, options), size)
        return found if x.is_float else Value(found.value, np.where(found.error < 0.5, 0.0, np.inf))

    def backward(
        upstream: Value, size: Sequence[int], shape: Sequence[int], *options: Any
    ) -> Value:
        transposed = [each.transposed() for each in maps(shape[-dims:], size, options)]
        return _mapped(upstream, transposed, shape[-dims:])

    rule(f"{name}.", planes(dims))(forward)
    rule(f"{name}_backward", planes(dims))(backward)


def _register_padding(name: str, dims: int, source_of: Callable[[Array, int], Array]) -> None:
    def sources(x: Value, pad: Sequence[int]) -> list[Array]:
        sides = zip(x.shape[-dims:], pad[-2::-2], pad[::-2], strict=True)
        return [source_of(np.arange(-before, size + after), size) for size, before, after in sides]

    def forward(x: Value, pad: Sequence[int]) -> Value:
        return x[(..., *np.ix_(*sources(x, pad)))]

    def backward(upstream: Value, x: Value, pad: Sequence[int]) -> Value:
        maps = [_Map.of(each[:, None], [np.ones((len(each), 1))]) for each in sources(x, pad)]
        return _mapped(upstream, [each.transposed() for each in maps], x.shape[-dims:])

    rule(name, planes(dims))(forward)
    rule(f"{name}_backward", planes(dims))(backward)


for _dims, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_interpolation(f"upsample_{_linear}{_dims}d", _dims, _Filter(triangle, 1))
    for _name, _shift in (("upsample_nearest", 0.0), ("_upsample_nearest_exact", 0.5)):
        _register_interpolation(f"{_name}{_dims}d", _dims, functools.partial(_nearest, _shift))
    _register_padding(f"replication_pad{_dims}d", _dims, lambda at, n: np.clip(at, 0, n - 1))
    _register_padding(f"reflection_pad{_dims}d", _dims, lambda at, n: n - 1 - abs(n - 1 - abs(at)))
_register_interpolation("upsample_bicubic2d", 2, _Filter(cubic, 2))
_register_interpolation("_upsample_bilinear2d_aa", 2, _Filter(triangle, 1, antialias=True))
_register_interpolation("_upsample_bicubic2d_aa", 2, _Filter(lambda d: cubic(d, -0.5), 2, True))
_register_interpolation("_upsample_lanczos2d_aa", 2, _Filter(_lanczos, 3, antialias=True))
