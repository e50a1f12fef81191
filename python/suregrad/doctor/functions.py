"""Watches custom autograd Functions at their nodes: their kernels may bypass the dispatcher."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from suregrad import torch_private
from suregrad.doctor import differences, host, places, reproducer, scan
from suregrad.doctor.host import Array
from suregrad.doctor.places import BACKWARD, Place, Site
from suregrad.doctor.provenance import Reading
from suregrad.doctor.reference import meta
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.state import Randomness
from suregrad.doctor.watch import Watch
from suregrad.patching import patched
from suregrad.text import first_line

# Calls with the same shapes that are probed in each pass: one, or more while they are small.
_PROBED_ELEMENTS, _MOST_PROBED_CALLS = 1 << 18, 16
_LARGEST_INPUT = 1 << 27
_NO_REFERENCE = "its forward has no reference; its gradients were held to finite differences of it"


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and host.is_readable(value)


class _Recording:
    """All that is needed to run one call's forward again."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not all(map(host.has_data, tensors)):
            raise Unverifiable("it has a tensor that cannot be read")
        if any(each.numel() > _LARGEST_INPUT for each in tensors if each.requires_grad):
            raise Unverifiable("it is too large for finite differences")
        self.function, self._kwargs = function, kwargs
        self.kinds = [(x.device, x.requires_grad) if isinstance(x, Tensor) else None for x in args]
        # A parameter keeps its value until backward, and may carry attributes that forward needs.
        self.args = [
            x
            if not isinstance(x, Tensor) or isinstance(x, torch.nn.Parameter)
            else host.copy_with_strides(x)
            for x in args
        ]
        self._randomness = Randomness({each.device for each in tensors})
        self.autocast: tuple[str, torch.dtype] | None = None
        self.outputs: list[Tensor | None] = []

    def _argument(self, position: int, replacement: Tensor | None) -> Any:
        given, kind = self.args[position], self.kinds[position]
        if kind is None:
            return torch_private.without_mode_key(given)
        if replacement is None and isinstance(given, torch.nn.Parameter):
            return given
        fresh = host.copy_with_strides(given, kind[0])
        if replacement is not None:
            overlaps = any(stride == 0 for stride in given.stride())
            fresh = replacement.to(kind[0], copy=True) if overlaps else fresh.copy_(replacement)
        return fresh.requires_grad_(kind[1])

    def rerun(self, kept: Sequence[int], position: int, replacement: Tensor | None) -> list[Array]:
        args = [
            self._argument(at, replacement if at == position else None)
            for at in range(len(self.args))
        ]
        now = Randomness(self._randomness.devices)
        self._randomness.restore()
        try:
            with contextlib.ExitStack() as stack:
                if self.autocast:
                    stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
                outputs = self.function.apply(*args, **self._kwargs)
        except Exception as error:
            raise Unverifiable(f"its forward cannot be run again ({first_line(error)})") from error
        finally:
            now.restore()
        listed = outputs if isinstance(outputs, tuple) else (outputs,)
        return [host.values(listed[number]) for number in kept]


class _Call:
    """One call of a Function, from its forward to the end of its backward."""

    def __init__(self, watch: Watch, name: str, place: Place, args: Sequence[Any]) -> None:
        self._watch, self._name, self._place = watch, name, place._replace(function=name)
        tensors = [each for each in args if isinstance(each, Tensor)]
        self._positions = [at for at, each in enumerate(args) if isinstance(each, Tensor)]
        self._parameters = [x for x in tensors if watch.subject.parameter_behind(x) is not None]
        self._inputs = places.describe_tensors(tensors)
        self.recording: _Recording | None = None
        self._upstream: list[Tensor | None] = []
        self._activity = self._count_activity()

    def _count_activity(self) -> tuple[int, int]:
        return self._watch.evidence.communications, self._watch.evidence.backward_passes

    def _site(self, phase: str) -> Site:
        site = self._watch.site(self._name, self._place._replace(phase=phase), ())
        site.inputs = self._inputs
        return site

    def skip(self, reason: str) -> None:
        self.recording = None
        self._watch.evidence.skipped[self._name, reason] += 1

    def _stayed_local(self) -> None:
        if self.recording and self._count_activity() != self._activity:
            self.skip("it communicates or runs a backward pass, so it cannot be run again")

    def after_forward(self, args: Sequence[Any], result: Any) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        inputs = [each for each in args if isinstance(each, Tensor)]
        reading = Reading(inputs, functools.cache(lambda: self._site(self._place.phase)))
        for output in outputs:
            if isinstance(output, Tensor) and not any(output is each for each in inputs):
                self._watch.provenance.observe_boundary(reading, output)
        self._stayed_local()
        if self.recording:
            self.recording.outputs = [host.copy(x) if _is_float(x) else None for x in outputs]

    def before_backward(self, upstream: Sequence[Tensor | None]) -> None:
        self._activity = self._count_activity()
        if self.recording:
            with torch_private.unobserved():
                self._upstream = [
                    host.copy(x) if x is not None and _is_float(x) else None for x in upstream
                ]

    def after_backward(self, gradients: Sequence[Tensor | None], upstream: Sequence[Any]) -> None:
        edges = [node for node, _ in torch_private.running_node().next_functions]
        site = functools.cache(lambda: self._site(BACKWARD))
        with torch_private.unobserved():
            reading = Reading([*(x for x in upstream if x is not None), *self._parameters], site)
            for gradient, edge in zip(gradients, edges, strict=True):
                if gradient is not None:
                    self._watch.provenance.observe_boundary(reading, gradient)
                elif edge is not None:
                    for leaf in places.leaves_from([edge]):
                        self._watch.evidence.history(leaf).dropped_by = site()
        self._stayed_local()
        if self.recording:
            try:
                with torch_private.modes_off(), torch.no_grad(), np.errstate(all="ignore"):
                    self._probe(self.recording, gradients, edges, site)
            except Unverifiable as reason:
                self.skip(str(reason))
        self.recording, self._upstream = None, []

    def _prober(self, recording: _Recording) -> tuple[list[int], differences.Prober] | None:
        pairs = list(zip(self._upstream, recording.outputs, strict=True))
        kept = {n: (u, y) for n, (u, y) in enumerate(pairs) if u is not None and y is not None}
        summaries = [scan.scan(upstream) for upstream, _ in kept.values()]
        if all(each.all_zero for each in summaries) or not all(each.finite for each in summaries):
            return None
        outputs = recording.rerun(list(kept), -1, None)
        held: list[Any] = [*recording.args, *recording.outputs]
        dtypes = {x.dtype for x in held if _is_float(x)}
        dtypes |= {recording.autocast[1]} if recording.autocast else set()
        for again, (_, output) in zip(outputs, kept.values(), strict=True):
            found = scan.scan(output, torch.from_numpy(again))
            if not found.error_norm <= 4 * max(torch.finfo(x).eps for x in dtypes) * found.norm:
                raise Unverifiable("its forward gives another result when it is run again")
        upstream = [host.values(each) for each, _ in kept.values()]
        return list(kept), differences.Prober(upstream, outputs, dtypes)

    def _probe(
        self,
        recording: _Recording,
        gradients: Sequence[Any],
        edges: Sequence[Any],
        site: Callable[[], Site],
    ) -> None:
        if (prepared := self._prober(recording)) is None:
            return
        (kept, prober), evidence, wrong = prepared, self._watch.evidence, []
        for position, gradient, edge in zip(self._positions, gradients, edges, strict=True):
            x = recording.args[position]
            if edge is None or not _is_float(x) or x.numel() == 0:
                continue
            claimed = np.zeros(x.shape) if gradient is None else host.values(gradient)
            if not np.isfinite(claimed).all():
                continue
            try:
                found = prober.check(functools.partial(recording.rerun, kept, position), x, claimed)
            except Unverifiable as reason:
                evidence.skipped[self._name, f"for argument {position}, {reason}"] += 1
                continue
            evidence.functions_checked += 1
            if found:
                wrong.append((position, found, gradient is not None, bool(claimed.any())))
                site().parameters += places.leaves_from([edge])
        evidence.skipped[self._name, _NO_REFERENCE] += 1
        if wrong:
            self._report(recording, wrong, site())

    def _report(self, recording: _Recording, wrong: Sequence[Any], site: Site) -> None:
        position, found, returned, nonzero = wrong[0]
        x = recording.args[position]
        # Gradient reversal and clipping pass their input on, and mean to change its gradient.
        passes_on = any(
            y is not None and y.shape == x.shape and not scan.scan(x, y).different
            for y in recording.outputs
        )
        what = (
            "a wrong gradient" if nonzero else "a gradient of zeros" if returned else "no gradient"
        )
        which = " and ".join(str(each[0]) for each in wrong)
        description = (
            f"gave {what} for argument{'s' * (len(wrong) > 1)} {which}: along one direction its "
            f"backward has a slope of {found.claimed:.4g}, where finite differences of its forward "
            f"give {found.measured:.4g} (tolerance {found.tolerance:.1g})"
        )
        if self._watch.capture:
            site.capture = reproducer.FunctionCapture(recording, self._upstream, position, found)
        certain = returned and not (passes_on and nonzero)
        self._watch.evidence.add_fault(site, description, certain)


class FunctionWatch:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._probed: Counter[Hashable] = Counter()
        self._pass = 0
        self._open: list[_Call | None] = []  # Functions with setup_context, between its two halves

    def _begin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Call | None:
        watch = self._watch
        place = watch.locator.here()
        if not torch_private.has_modes() or not watch.wants(place):
            return None
        call = _Call(watch, f"{function.__name__}Backward", place, args)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not any(each.requires_grad for each in tensors):
            return call
        if self._pass != watch.evidence.backward_passes:
            self._pass, self._probed = watch.evidence.backward_passes, Counter()
        key = function, meta.signature(list(args))
        size = max(sum(each.numel() for each in tensors), _PROBED_ELEMENTS // _MOST_PROBED_CALLS)
        if self._probed[key] < _PROBED_ELEMENTS:
            self._probed[key] += size
            kind = tensors[0].device.type
            autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            try:
                with torch_private.unobserved():
                    call.recording = _Recording(function, args, kwargs)
                call.recording.autocast = (
                    (kind, torch.get_autocast_dtype(kind)) if autocast else None
                )
            except Unverifiable as reason:
                call.skip(str(reason))
        return call

    def _wrap(self, function: Any, stack: contextlib.ExitStack) -> None:
        forward, setup = function.forward, function.setup_context
        two_halves = setup is not Function.setup_context

        def attach(ctx: Any, call: _Call | None) -> None:
            if call is not None and any(ctx.needs_input_grad):
                ctx.register_prehook(call.before_backward)
                ctx.register_hook(call.after_backward)

        @functools.wraps(forward)
        def watched_forward(*given: Any, **kwargs: Any) -> Any:
            args = given if two_halves else given[1:]
            direct = not two_halves and torch_private.function_of(given[0]) is not function
            call = None if direct else self._begin(function, args, kwargs)
            if call is None:
                self._open = [None]
                return forward(*given, **kwargs)
            locator = self._watch.locator
            locator.functions.append((f"{function.__name__}Backward", locator.here().modules))
            try:
                result = forward(*given, **kwargs)
            finally:
                locator.functions.pop()
            with torch_private.unobserved():
                call.after_forward(args, result)
            self._open = [call]
            if not two_halves:
                attach(given[0], self._open.pop())
            return result

        def watched_setup(ctx: Any, *args: Any, **kwargs: Any) -> Any:
            attach(ctx, self._open.pop() if self._open else None)
            return setup(ctx, *args, **kwargs)

        stack.enter_context(patched(function, "forward", staticmethod(watched_forward)))
        if two_halves:
            stack.enter_context(patched(function, "setup_context", staticmethod(watched_setup)))

    def _note_checkpoint(self, stack: contextlib.ExitStack) -> None:
        function: Any = CheckpointFunction
        forward = function.forward

        def watched_forward(ctx: Any, *args: Any) -> Any:
            self._watch.evidence.frozen_checkpoint |= not any(ctx.needs_input_grad)
            self._watch.locator.here()
            return forward(ctx, *args)

        stack.enter_context(patched(function, "forward", staticmethod(watched_forward)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Covers Functions that are defined meanwhile too."""
        with contextlib.ExitStack() as stack:

            def cover(function: Any, /, **options: Any) -> None:
                if places.is_foreign(function):
                    self._wrap(function, stack)

            for function in _subclasses_last_first(Function):
                cover(function)
            stack.enter_context(patched(Function, "__init_subclass__", classmethod(cover)))
            self._note_checkpoint(stack)
            yield


def _subclasses_last_first(base: Any) -> list[type]:
    """A class is wrapped before its parents, so that it takes their unwrapped forward."""
    found = [
        each for child in base.__subclasses__() for each in (*_subclasses_last_first(child), child)
    ]
    return list(dict.fromkeys(found))
