"""Compares what one call of an operation gave with its float64 formula."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import host
from suregrad.doctor.reference import blas, decomposition, kinds, meta, operations, sampling, values
from suregrad.doctor.reference.comparison import Expected, Mismatch, Verdict, compare
from suregrad.doctor.reference.rules import (
    Arguments,
    Refuted,
    Rule,
    Unverifiable,
    elementwise,
    written,
)
from suregrad.doctor.reference.sampling import Budget, Key, Sample, Split, TensorAxes
from suregrad.doctor.reference.values import Stored, Value

# Elements read for the first call with given shapes and strides, and for later ones.
_FIRST_BUDGET, _LATER_BUDGET, _LEAST_BUDGET = 1 << 20, 1 << 16, 1 << 13
_PIECE = 1 << 18  # so many elements stay in the cache
_EVERY_RESULT = range(-8, 16)

__all__ = ["Checker", "Mismatch", "Verdict"]


def _precision(rule: Rule, tensors: Sequence[Tensor]) -> values.Precision:
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = next((each for each in reversed(values.PRECISIONS) if each in dtypes), torch.float32)
    chosen = values.PRECISIONS[dtype]
    if rule.product and tensors and dtype in (torch.float32, torch.complex64):
        products = ("matmul", "conv", "rnn") if rule.product == "any" else (rule.product,)
        device = tensors[0].device.type
        roundoff = max(torch_private.product_roundoff(device, each) for each in products)
        return chosen._replace(product=8 * roundoff)
    return chosen


class _Call:
    """What one formula checks: a whole call, or one item of a foreach operation's lists."""

    def __init__(self, rule: Rule, given: Arguments, budget: Budget, verdict: Verdict) -> None:
        self.rule, self.given = rule, given
        self._budget, self._verdict = budget.times(rule.speed), verdict
        self._expected_before: list[Expected] | None = None
        self.sizes: dict[int, int] = {}  # of the later results, by the formula

    def _splits(self, results: Sequence[Any]) -> Sequence[Split]:
        if self.rule.fills:
            dims = elementwise(Arguments(results[:1] or self.given.args[:1], {}))[0].results[0]
            return [Split({}, {0: dims})]
        splits = self.rule.splits(self.given) if self.rule.splits else ()
        return splits or [Split({}, dict.fromkeys(_EVERY_RESULT, ()))]

    def _shapes(self, split: Split, results: Sequence[Any]) -> sampling.Shapes:
        barely_read = *self.rule.barely_read, *split.barely_read
        read = [(key, x) for key, x in self.given.tensors() if key not in barely_read]
        shapes = [(x.shape, split.arguments.get(key, ())) for key, x in read]
        for number, result in enumerate(results):
            if isinstance(result, Tensor) and number in split.results:
                shapes.append((result.shape, split.results[number]))
        return shapes

    def expect(self, results: Sequence[Any], generator: np.random.Generator) -> Iterator[Expected]:
        tensors = [x for _, x in self.given.tensors()]
        tensors += [x for x in results if isinstance(x, Tensor)]
        for tensor in tensors:
            if host.is_readable(tensor):
                continue
            if tensor.dtype not in host.COMPLEX_TYPES or not host.has_data(tensor):
                raise Unverifiable(f"it has a tensor that cannot be read ({_kind(tensor)})")
            if not self.rule.takes_complex:
                raise Unverifiable("it has no reference for complex numbers")
        precision, fetch = _precision(self.rule, tensors), _Fetcher()
        for split in self._splits(results):
            shapes = self._shapes(split, results)
            for sample, size in sampling.samples(split, shapes, self._budget, generator):
                if size > sampling.LARGEST_PIECE and not split.bounded:
                    raise Unverifiable("it is too large to check whole, and cannot be sampled")
                with values.working_in(precision), blas.with_few_threads(split.bounded):
                    found = self._evaluate(split, sample, fetch, results)
                for number in found.keys() & split.results.keys():
                    dims, value = split.results[number], found[number]
                    if number > 0:
                        shape = sampling.whole_shape(value.shape, dims, sample)
                        self.sizes[number] = math.prod(shape)
                    yield Expected(number, dims, sample, value, precision)

    def expect_now(self, results: Sequence[Any], generator: np.random.Generator) -> None:
        """For an operation that is about to overwrite its arguments."""
        self._expected_before, self._budget = [], self._budget.at_most(self._budget.in_place)
        for each in self.expect(results, generator):
            if isinstance(each.value, Stored):  # it would be read from the overwritten memory
                each = each._replace(value=Value(each.value.value))
            self._expected_before.append(each)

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

    def finish(
        self, results: Sequence[Any], generator: np.random.Generator, judge_kinds_of: Any = None
    ) -> None:
        """`judge_kinds_of` is the operation, if only its formula can tell its results' shapes."""
        stored: dict[int, host.Array] = {}
        before = self._expected_before
        for each in self.expect(results, generator) if before is None else before:
            number = each.number
            result = self.given.args[written(number)] if number < 0 else results[number]
            if judge_kinds_of and isinstance(result, Tensor) and number >= 0:
                wrong = kinds.against_formula(judge_kinds_of, self.given, each, result)
                self._verdict.mismatch = wrong
            if isinstance(result, Tensor) and result.numel() and not self._verdict.mismatch:
                if number not in stored:
                    stored[number] = host.raw(result)
                with values.working_in(each.precision):
                    compare(each, result, stored[number], self._verdict)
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


def _kept(tensor: Tensor) -> Tensor:
    return host.copy(tensor) if host.has_data(tensor) else tensor


def _is_empty(result: Any) -> bool:
    return isinstance(result, Tensor) and not result.numel()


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
    if about.is_view and not about.is_composite:
        return Rule(
            lambda x, *args, **kwargs: decomposition.view_of(operation, x, Arguments(args, kwargs))
        )
    if about.rule or about.per_tensor:
        return about.rule
    functional = operations.functional_form(operation)
    if functional is not None and (rule := operations.describe(functional).rule):
        return rule
    return None if about.random and not about.is_composite else decomposition.rule_for(operation)


def _budget(calls: int) -> Budget:
    """For the latest of so many calls with the same shapes. It halves at every other call."""
    if calls == 1:
        return Budget(_FIRST_BUDGET, _FIRST_BUDGET, _PIECE)
    return Budget(max(_LATER_BUDGET >> (calls - 2) // 2, _LEAST_BUDGET), _LATER_BUDGET, _PIECE)


class Checker:
    """Checks calls one after another. Calls like an earlier one get smaller, different samples."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._seen: Counter[Hashable] = Counter()
        self._predictions = kinds.Predictions()

    def begin(self, operation: Any, given: Arguments) -> Callable[[Any], Verdict]:
        """Call before the operation runs, and call what it returns with the result."""
        verdict, calls = Verdict(), list[_Call]()
        key = operation, meta.signature([given.args, list(given.kwargs.items())])
        self._seen[key] += 1
        budget = _budget(self._seen[key])
        judge = self._predictions.judge(operation, given, key)
        self._guarded(verdict, lambda: calls.extend(self._plan(operation, given, budget, verdict)))

        def finish(result: Any) -> Verdict:
            result = given.kwargs.get("out") if result is None else result
            if not verdict.unverifiable:
                compare_all = functools.partial(self._finish, operation, calls, result, verdict)
                self._guarded(verdict, lambda: compare_all(judge.is_known))
            wrong_kind = judge.objection(result, calls[0].sizes if calls else {})
            verdict.mismatch = wrong_kind or verdict.mismatch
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

    def _plan(
        self, operation: Any, given: Arguments, budget: Budget, verdict: Verdict
    ) -> list[_Call]:
        about, rule = operations.describe(operation), _rule_for(operation)
        if rule is None:
            raise Unverifiable("it is random" if about.random else "it has no float64 reference")
        inputs = {name: x for name, x in given.kwargs.items() if name not in about.written}
        parts = [Arguments(given.args, inputs)]
        if about.per_tensor:
            parts = _items(operation, parts[0])
            share = max(budget.lines // math.isqrt(len(parts)), _LATER_BUDGET // 4)
            budget = budget._replace(elements=min(budget.elements, share), lines=share)
        calls = [_Call(rule, part, budget, verdict) for part in parts]
        outs = [x for key, x in given.tensors() if isinstance(key, str) and key in about.written]
        overlap = any(
            torch_private.shares_memory(x, y) for x in outs for _, y in parts[0].tensors()
        )
        in_place = overlap or rule.writes or (about.written and not outs)
        if in_place and not rule.sees_results:
            for call in calls:
                call.expect_now(outs, self._generator)
        elif overlap or (0 in about.written and 0 not in rule.barely_read):
            for call in calls:  # the formula needs the results, and so must run afterwards
                call.given = call.given.mapped(
                    lambda key, x: _kept(x) if overlap or key == 0 else x
                )
        return calls

    def _finish(
        self, operation: Any, calls: list[_Call], result: Any, verdict: Verdict, knows_kinds: bool
    ) -> None:
        per_tensor = operations.describe(operation).per_tensor
        for item, call in enumerate(calls):
            if per_tensor or result is None:
                results = [result[item] if result else call.given.args[0]]
            elif isinstance(result, (bool, int, float)):
                kind, knows_kinds = torch.float64 if isinstance(result, float) else None, True
                results = [torch.tensor(result, dtype=kind, device="cpu")]
            else:
                results = operations.flat_results(result)
            if knows_kinds and not call.rule.writes and all(map(_is_empty, results)):
                continue
            try:
                call.finish(results, self._generator, None if knows_kinds else operation)
            except Refuted as reason:
                verdict.mismatch = Mismatch(str(reason))
            if verdict.mismatch:
                tensors = [x for _, x in call.given.tensors()]
                where = item if per_tensor else None
                verdict.mismatch = dataclasses.replace(
                    verdict.mismatch, tensors=tensors, item=where
                )
                return
