"""Compares what one call of an operation gave with its float64 formula."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import host
from suregrad.doctor.reference import decomposition, meta, operations, sampling, values
from suregrad.doctor.reference.rules import Arguments, Rule, Unverifiable, elementwise, written
from suregrad.doctor.reference.sampling import Key, Sample, Split, TensorAxes
from suregrad.doctor.reference.values import Stored, Value

# Elements read for the first call with given shapes and strides, and for each later one.
_FIRST_BUDGET, _LATER_BUDGET = 1 << 20, 1 << 16
_LARGEST_PIECE = 1 << 24
_EVERY_RESULT = range(-8, 16)


@dataclass(frozen=True)
class Mismatch:
    """`description` completes "The operation ...". `tensors` are the arguments involved."""

    description: str
    tensors: Sequence[Tensor] = ()
    # What the reproducer tests: result number, position, and the value with its tolerance.
    witness: tuple[int, list[int], float, float] | None = None
    expected_kind: tuple[str, list[int]] | None = None  # or else the dtype and shape
    item: int | None = None  # of a foreach operation's lists


@dataclass
class Verdict:
    compared: int = 0  # elements for which the formula gives a value and a finite tolerance
    undetermined: int = 0  # elements for which any result is acceptable, as after an overflow
    mismatch: Mismatch | None = None
    unverifiable: str = ""


class _Expected(NamedTuple):
    number: int
    dims: TensorAxes
    sample: Sample
    value: Value


def _precision(rule: Rule, tensors: Sequence[Tensor]) -> values.Precision:
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = next((each for each in reversed(values.PRECISIONS) if each in dtypes), torch.float32)
    chosen = values.PRECISIONS[dtype]
    if rule.product and dtype == torch.float32:
        roundoff = torch_private.product_roundoff(tensors[0].device.type, rule.product)
        return chosen._replace(product=8 * roundoff)
    return chosen


def _disagreement(actual: host.Array, expected: Value, dtype: torch.dtype) -> tuple[Any, Any]:
    """Two masks: the elements that are wrong, and those that the formula can judge at all."""
    value, error = expected.value, expected.error
    if not dtype.is_floating_point:
        certain = np.asarray(error == 0) & np.isfinite(value)
        return certain & (actual != value.astype(host.numpy_type(dtype))), certain
    certain = np.isfinite(error) & ~np.isnan(value)
    wrong = certain & ~(np.abs(actual - value) <= error) & (actual != value)
    if wrong.any():
        wrong &= ~(np.isinf(actual) & (np.abs(value) + error >= values.PRECISIONS[dtype].limit))
    return wrong, certain


def _describe(actual: host.Array, expected: Value, wrong: host.Array, at: tuple[Any, ...]) -> str:
    share = f"{int(wrong.sum()):,} of {wrong.size:,} values compared"
    if not actual.any():
        return f"gave only zeros, wrong in {share}"
    if not np.isfinite(actual[at]):
        return f"gave {'NaN' if np.isnan(actual[at]) else 'Inf'} for {share}"
    ratios = actual[wrong] / expected.value[wrong].astype(float)
    alike = ratios.size > 3 and np.isfinite(ratios).all()
    if alike and ratios.std() < min(0.01 * abs(ratios.mean()), 0.5 * abs(ratios.mean() - 1)):
        return f"gave {ratios.mean():.4g} times the right result in {share}"
    return f"was wrong in {share}"


def _compare(expected: _Expected, result: Tensor, stored: host.Array, verdict: Verdict) -> None:
    actual = host.widen(sampling.select(stored, expected.dims, expected.sample), result.dtype)
    value = expected.value
    if value.ndim and value.shape != actual.shape:
        if value.value.size != actual.size:
            raise Unverifiable(f"its reference has shape {value.shape} for {actual.shape}")
        value = value.reshape(*actual.shape)
    value = value.broadcast_to(actual.shape)
    wrong, certain = _disagreement(actual, value, result.dtype)
    compared = int(np.count_nonzero(np.broadcast_to(certain, actual.shape)))
    verdict.compared += compared
    verdict.undetermined += actual.size - compared
    if not wrong.any():
        return
    gaps = np.nan_to_num(np.abs(actual.astype(float) - value.value), nan=np.inf)
    at = np.unravel_index(np.argmax(np.where(wrong, gaps, -1)), actual.shape)
    whole = sampling.position_in_whole(at, result.shape, expected.dims, expected.sample)
    right, tolerance = float(value.value[at]), float(value.errors[at])
    name = f"argument {written(expected.number)}" if expected.number < 0 else "result"
    name += f" {expected.number}" if expected.number > 0 else ""
    description = (
        f"{_describe(actual, value, np.asarray(wrong), at)}: {name}{whole or ''} is "
        f"{float(actual[at]):.6g}, where float64 gives {right:.6g} (tolerance {tolerance:.1g})"
    )
    witness = expected.number, whole, right, tolerance
    verdict.mismatch = Mismatch(description, witness=witness)


class _Call:
    """What one formula checks: a whole call, or one item of a foreach operation's lists."""

    def __init__(self, rule: Rule, given: Arguments, budget: int, verdict: Verdict) -> None:
        self.rule, self.given = rule, given
        self._budget, self._verdict = budget * rule.speed, verdict
        # Computed before the operation runs, if that will overwrite its arguments.
        self.expected_before: list[_Expected] | None = None

    def _splits(self, results: Sequence[Any]) -> Sequence[Split]:
        if self.rule.fills:
            dims = elementwise(Arguments(results[:1] or self.given.args[:1], {}))[0].results[0]
            return [Split({}, {0: dims})]
        splits = self.rule.splits(self.given) if self.rule.splits else ()
        return splits or [Split({}, dict.fromkeys(_EVERY_RESULT, ()))]

    def _cost(self, split: Split, results: Sequence[Any]) -> sampling.Cost:
        barely_read = *self.rule.barely_read, *split.barely_read
        read = [(key, x) for key, x in self.given.tensors() if key not in barely_read]
        shapes = [(x.shape, split.arguments.get(key, ())) for key, x in read]
        for number, result in enumerate(results):
            if isinstance(result, Tensor) and number in split.results:
                shapes.append((result.shape, split.results[number]))
        return sampling.Cost(split, shapes)

    def expect(self, results: Sequence[Any], generator: np.random.Generator) -> Iterator[_Expected]:
        tensors = [x for _, x in self.given.tensors()]
        tensors += [x for x in results if isinstance(x, Tensor)]
        for tensor in tensors:
            if not host.is_readable(tensor):
                raise Unverifiable(f"it has a tensor that cannot be read ({_kind(tensor)})")
        precision, fetch = _precision(self.rule, tensors), _Fetcher()
        for split in self._splits(results):
            cost = self._cost(split, results)
            for sample in sampling.samples(cost, self._budget, generator):
                size = cost.of({axis: len(at) for axis, at in sample.items()})
                if size > _LARGEST_PIECE and not split.bounded:
                    raise Unverifiable("it is too large to check whole, and cannot be sampled")
                with values.working_in(precision):
                    found = self._evaluate(split, sample, fetch, results)
                for number in found.keys() & split.results.keys():
                    yield _Expected(number, split.results[number], sample, found[number])

    def _evaluate(
        self, split: Split, sample: Sample, fetch: "_Fetcher", results: Sequence[Any]
    ) -> dict[int, Value]:
        def argument(key: Key, tensor: Tensor) -> Value:
            return fetch(tensor, split.arguments.get(key, ()), sample)

        args, kwargs = self.given.mapped(argument)
        positions = {
            name: sample.get(axis, np.arange(axis.size)) for name, axis in split.positions.items()
        }
        seen = [
            fetch(x, split.results.get(number, ()), sample) if isinstance(x, Tensor) else None
            for number, x in enumerate(results if self.rule.sees_results else ())
        ]
        given = Arguments(args, {**kwargs, **positions})
        return operations.apply(self.rule, given, seen, split.results.keys())

    def finish(self, results: Sequence[Any], generator: np.random.Generator) -> None:
        stored: dict[int, host.Array] = {}
        for each in (
            self.expect(results, generator)
            if self.expected_before is None
            else self.expected_before
        ):
            number = each.number
            result = self.given.args[written(number)] if number < 0 else results[number]
            if isinstance(result, Tensor) and result.numel():
                if number not in stored:
                    stored[number] = host.raw(result)
                with np.errstate(all="ignore"):
                    _compare(each, result, stored[number], self._verdict)
            if self._verdict.mismatch:
                return


class _Fetcher:
    """Brings each tensor to the host once."""

    def __init__(self) -> None:
        self._fetched: dict[int, Stored] = {}

    def __call__(self, tensor: Tensor, dims: TensorAxes, sample: Sample) -> Value:
        if id(tensor) not in self._fetched:
            self._fetched[id(tensor)] = Stored.of(tensor)
        whole = self._fetched[id(tensor)]
        return whole.moved(lambda array: sampling.select(array, dims, sample)) if sample else whole


def _kind(tensor: Tensor) -> str:
    return str(tensor.dtype if tensor.layout == torch.strided else tensor.layout)


def _items(operation: Any, given: Arguments) -> list[Arguments]:
    """A foreach operation's arguments for each position of its lists."""
    args = list(given.args)
    last = torch_private.schema(operation).arguments[len(args) - 1]
    if last.name == "scalars" and isinstance(args[-1], Tensor):
        args[-1] = host.values(args[-1]).tolist()
    length = max(len(each) for each in args if isinstance(each, list))

    def at(argument: Any, item: int) -> Any:
        return (argument[item] if argument else None) if isinstance(argument, list) else argument

    return [Arguments([at(each, item) for each in args], given.kwargs) for item in range(length)]


@functools.cache
def _rule_for(operation: Any) -> Rule | None:
    about = operations.describe(operation)
    if about.is_view:
        return Rule(
            lambda x, *args, **kwargs: decomposition.view_of(operation, x, Arguments(args, kwargs))
        )
    if about.rule or about.random or about.per_tensor:
        return about.rule
    return decomposition.rule_for(operation)


class Checker:
    """Checks calls one after another. Calls like an earlier one get smaller, different samples."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._seen: Counter[Hashable] = Counter()
        self._predictions: dict[Hashable, Tensor | None] = {}

    def begin(self, operation: Any, given: Arguments) -> Callable[[Any], Verdict]:
        """Call before the operation runs, and call what it returns with the result."""
        verdict, calls = Verdict(), list[_Call]()
        key = operation, meta.signature([given.args, list(given.kwargs.items())])
        self._seen[key] += 1
        budget = _FIRST_BUDGET if self._seen[key] == 1 else _LATER_BUDGET
        self._guarded(verdict, lambda: calls.extend(self._plan(operation, given, budget, verdict)))

        def finish(result: Any) -> Verdict:
            if not verdict.unverifiable:
                self._guarded(verdict, lambda: self._finish(operation, calls, result, verdict))
            about = operations.describe(operation)
            if "::" not in about.name and not (about.written or about.per_tensor):
                verdict.mismatch = self._wrong_kind(key, given, result) or verdict.mismatch
            return verdict

        return finish

    @staticmethod
    def _guarded(verdict: Verdict, work: Callable[[], None]) -> None:
        try:
            work()
        except Unverifiable as reason:
            verdict.unverifiable = str(reason)
        except Exception as error:  # an overload or argument that the formula was not written for
            verdict.unverifiable = f"its reference failed ({first_line(error)})"

    def _plan(self, operation: Any, given: Arguments, budget: int, verdict: Verdict) -> list[_Call]:
        about, rule = operations.describe(operation), _rule_for(operation)
        if rule is None:
            raise Unverifiable("it is random" if about.random else "it has no float64 reference")
        inputs = {name: x for name, x in given.kwargs.items() if name not in about.written}
        parts = [Arguments(given.args, inputs)]
        if about.per_tensor:
            parts = _items(operation, parts[0])
            budget = max(budget // math.isqrt(len(parts)), _LATER_BUDGET // 4)
        calls = [_Call(rule, part, budget, verdict) for part in parts]
        outs = [x for key, x in given.tensors() if isinstance(key, str) and key in about.written]
        overlap = any(
            torch_private.shares_memory(x, y) for x in outs for _, y in parts[0].tensors()
        )
        in_place = overlap or rule.writes or (about.written and not outs)
        if in_place and not rule.sees_results:
            for call in calls:
                call.expected_before = list(call.expect(outs, self._generator))
        return calls

    def _finish(self, operation: Any, calls: list[_Call], result: Any, verdict: Verdict) -> None:
        per_tensor = operations.describe(operation).per_tensor
        for item, call in enumerate(calls):
            if per_tensor or result is None:
                results = [result[item] if result else call.given.args[0]]
            elif isinstance(result, (bool, int, float)):
                kind = torch.float64 if isinstance(result, float) else None
                results = [torch.tensor(result, dtype=kind, device="cpu")]
            else:
                results = operations.flat_results(result)
            call.finish(results, self._generator)
            if verdict.mismatch:
                tensors = [x for _, x in call.given.tensors()]
                where = item if per_tensor else None
                verdict.mismatch = dataclasses.replace(
                    verdict.mismatch, tensors=tensors, item=where
                )
                return

    def _wrong_kind(self, key: Any, given: Arguments, result: Any) -> Mismatch | None:
        """Compares the first result's shape and dtype with the meta kernel's.

        The other results, such as saved statistics, differ from device to device.
        """
        first = next(iter(operations.flat_results(result)), None)
        if not isinstance(first, Tensor) or not host.has_data(first):
            return None
        if key not in self._predictions:
            self._predictions[key] = meta.first_result(key[0], given)
        right = self._predictions[key]
        if right is None or (first.dtype == right.dtype and first.shape == right.shape):
            return None
        right = meta.first_result(key[0], given)  # the key leaves out the values of floats
        if right is None or (first.dtype == right.dtype and first.shape == right.shape):
            return None
        found, kind = ((str(x.dtype), list(x.shape)) for x in (first, right))
        description = (
            f"returned {found[0]} of shape {found[1]}, but must return {kind[0]} of shape {kind[1]}"
        )
        return Mismatch(description, [x for _, x in given.tensors()], expected_kind=kind)
