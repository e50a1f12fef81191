"""Computes a function of the tokens a chunk at a time, with one chunk's temporaries alive at once.

1. Forward calls the function on each chunk, copies its results out and drops its graph. Nothing is
   kept for a chunk: even small objects between the large blocks keep the allocator from reusing
   them.
2. If the result is a sum, each chunk's gradients are added up before its graph is dropped, and
   backward only multiplies them by the upstream gradient.
3. Otherwise backward computes each chunk again, from the same random and autocast state.

A function may also use a tensor that needs a gradient and is not among its inputs, such as a
learned temperature in a closure. Only autograd can reach that one, so each chunk then stays in the
graph, as an activation checkpoint. So it does if the function calls a module that FSDP gathers,
because FSDP's hooks expect one backward pass.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from suregrad._core import heap, saving, torch_private
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.distributed import fsdp
from suregrad.losses import checks, chunk_graph, chunk_state, chunk_sums
from suregrad.losses.chunk_reads import Chunk, DirectChunk
from suregrad.losses.chunk_sums import GradientSums, is_dense

__all__ = ["Chunk", "chunks_within", "in_chunk", "run"]

Results = tuple[Tensor, ...]
ChunkFunction = Callable[[Chunk], Results]

_thread = threading.local()


def in_chunk() -> bool:
    """Whether this thread is computing a chunk, in forward or in backward."""
    return getattr(_thread, "in_chunk", False)


@contextlib.contextmanager
def _within_chunk() -> Iterator[None]:
    before, _thread.in_chunk = in_chunk(), True
    try:
        yield
    finally:
        _thread.in_chunk = before


def budget_on(device: torch.device, memory_budget: int | None) -> int:
    budget = checks.memory_budget(memory_budget)
    return devices.default_budget(device) if budget is None else budget


def even_slices(start: int, stop: int, count: int) -> list[slice]:
    """At most `count` slices, but at least one, so that an empty result still has a grad_fn."""
    tokens = stop - start
    count = max(min(count, tokens), 1)
    ends = [start + tokens * part // count for part in range(count + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(count)]


def chunks_within(
    memory_budget: int | None, tokens: int, bytes_per_token: int, device: torch.device
) -> list[slice]:
    """The fewest slices of the tokens that each fit the budget. There is at least one."""
    budget, least = budget_on(device, memory_budget), max(bytes_per_token, 1)
    if budget < least:
        raise ValueError(
            f"memory_budget is {budget} bytes, and the least that would do is {least}."
        )
    return even_slices(0, tokens, -(-tokens // (budget // least)))


@audited
def _converted(total: Tensor, dtype: torch.dtype) -> Tensor:
    return total.to(dtype)


@audited
def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)


@audited
def _ones_like(total: Tensor) -> Tensor:
    return torch.ones_like(total)


@audited
def _scaled(upstream: Tensor, gradients: list[Tensor | None]) -> list[Tensor | None]:
    return [x if x is None else x.mul_(upstream.to(x.device)) for x in gradients]


class _Collected:
    """The chunks' results, joined along the tokens or summed."""

    def __init__(self, tokens: int, summed: bool) -> None:
        self._tokens, self._summed = tokens, summed
        self._values: list[Tensor] = []
        self._dtype = torch.float32

    @audited
    def add(self, tokens: slice, parts: Sequence[Tensor]) -> None:
        if self._summed:
            (part,) = parts
            self._dtype = torch.promote_types(part.dtype, torch.float32)
            wide = torch.float64 if devices.has_float64(part.device) else self._dtype
            part = part.to(torch.promote_types(wide, self._dtype), copy=True)
            self._values = [sum(self._values, part)]
            return
        if not self._values:
            self._values = [x.new_empty(self._tokens, *x.shape[1:]) for x in parts]
        for whole, part in zip(self._values, parts, strict=True):
            whole[tokens] = part

    def results(self) -> Results:
        return (_converted(self._values[0], self._dtype),) if self._summed else tuple(self._values)


class _Loop:
    """One call of `run`."""

    def __init__(
        self,
        function: ChunkFunction,
        slices: Sequence[slice],
        inputs: Sequence[Tensor],
        summed: bool,
        owners: Sequence[Any],
    ) -> None:
        self.function, self.slices, self.inputs, self.summed = function, slices, inputs, summed
        self.autocast = chunk_state.AutocastState(inputs)
        self.owners = owners
        if torch.is_grad_enabled():  # or else nothing is repeated
            self.random = chunk_state.RandomState(inputs)
            self.state = chunk_state.OwnersState(owners)
        self.trained = list({id(x): x for x in inputs if x.requires_grad}.values())
        self.device = inputs[0].device if inputs else torch.device("cpu")
        self.versions: list[tuple[Tensor, int]] = []  # of the inputs, once forward has ended
        self.samples = saving.Samples()
        self.is_linear, self.heap = True, heap.Trimmer(self.device)
        self.early: GradientSums | None = None  # the gradients for an upstream gradient of 1

    def compute(self, chunk: Chunk) -> Results:
        self.heap.trim_if_grown()
        with _within_chunk(), self.autocast.restored():
            return tuple(self.function(chunk))

    def new_sums(self, adopts: bool = False) -> tuple[GradientSums, Tensor]:
        """Empty sums, and the anchor for the chunks that add to them."""
        return GradientSums(self.trained, adopts), _zero(self.device).requires_grad_()

    def check_unchanged(self) -> None:
        for tensor, version in self.versions:
            if torch_private.version(tensor) != version:
                raise chunk_state.changed_in_place(tensor)

    def end_forward(self) -> None:
        self.versions = [(x, torch_private.version(x)) for x in (*self.inputs, *self.trained)]
        self.samples = saving.Samples([x for x, _ in self.versions] * torch.is_grad_enabled())

    def differentiate(
        self, results: Results, upstream: Sequence[Tensor | None], to: list[Tensor], **options: Any
    ) -> Sequence[Tensor | None]:
        """One chunk's backward. It leaves the next chunk the random numbers that it would have."""
        pairs = zip(results, upstream, strict=True)
        wanted = [
            (x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad
        ]
        if not wanted or not to:
            return [None] * len(to)
        self.heap.trim_if_grown()
        outputs, gradients = zip(*wanted, strict=True)
        keeping = chunk_state.keeping_random_state(self.inputs)
        with keeping, _within_chunk(), torch_private.autocast_off():
            return torch.autograd.grad(outputs, to, gradients, allow_unused=True, **options)

    def forward(self) -> Results | None:
        """None if it turns out that the chunks have to stay in the graph."""
        sums, anchor = self.new_sums(adopts=True)

        def leave_to_autograd() -> None:
            sums.adopts = False

        with fsdp.noticing_units(leave_to_autograd):
            results = self._chunk_by_chunk(sums, anchor)
        sums.has_ended = True
        return results

    def _chunk_by_chunk(self, sums: GradientSums, anchor: Tensor) -> Results | None:
        collected = _Collected(self.slices[-1].stop, self.summed)
        differentiable: set[int] = set()
        # In float16, small gradients survive only if the loss scale comes first.
        dtypes = (*self.autocast.dtypes.values(), *(x.dtype for x in self.inputs))
        early = self.summed and torch.float16 not in dtypes
        for tokens in self.slices:
            chunk, first_node = Chunk(tokens, sums, anchor), torch_private.latest_node_number() + 1
            with (saved := chunk_state.OwnSavedTensors()):
                results = self.compute(chunk)
                self.trained = list(sums.tensors.values())
                graph = chunk_graph.survey(results, anchor, first_node)
                if not (graph.is_closed and sums.adopts):
                    return None
                waits = chunk.waits_for_upstream or torch.float16 in saved.dtypes
                if early := early and not waits and is_dense(results[0]):
                    self.differentiate(results, [_ones_like(results[0])], [anchor])
            self.is_linear &= graph.is_linear
            differentiable.update(n for n, x in enumerate(results) if x.requires_grad)
            collected.add(tokens, [x.detach() for x in results])
            del results, chunk
        self.early = sums if early else None
        self.end_forward()
        if not differentiable:
            return collected.results()
        return _Node.apply((self, collected.results(), differentiable), *self.trained)  # type: ignore[no-any-return]

    def _early_gradients(self, upstream: Tensor | None) -> list[Tensor | None] | None:
        """Those that forward computed, if they serve. They are scaled in place, so serve once."""
        early, self.early = self.early, None
        if early is None or upstream is None:
            return None
        if not self.is_linear and (devices.is_capturing(upstream.device) or upstream != 1):
            return None
        return _scaled(upstream, early.take())

    def backward(self, upstream: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        self.check_unchanged()
        batched = any(type(x) is Tensor and not torch_private.is_plain(x) for x in upstream)
        if torch.is_grad_enabled() or batched:
            self.samples.check()
            return self._direct_gradients(upstream)
        if (gradients := self._early_gradients(upstream[0])) is not None:
            return gradients
        self.samples.check()
        sums, anchor = self.new_sums()
        with self._repeating():
            for tokens in self.slices:
                share = self._share(upstream, tokens)
                with chunk_state.OwnSavedTensors():
                    self.differentiate(self.compute(Chunk(tokens, sums, anchor)), share, [anchor])
        sums.has_ended = True
        return sums.take()

    def _direct_gradients(self, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """By plain operations, which create_graph can differentiate and vmap can batch."""
        create_graph = torch.is_grad_enabled()
        totals: dict[int, Tensor] = {}
        with self._repeating():
            # Autograd stops at these views, even if one input was computed from another.
            views = {id(x): x.view_as(x) for x in self.trained if x.requires_grad}
            read = {id(x): x.detach() for x in self.inputs} | views
            for tokens in self.slices:
                results = self.compute(DirectChunk(tokens, read))
                share = self._share(upstream, tokens)
                found = self.differentiate(
                    results, share, [*views.values()], create_graph=create_graph
                )
                for key, part in zip(views, found, strict=True):
                    if part is not None:
                        wide = part.to(torch.promote_types(part.dtype, torch.float32))
                        totals[key] = totals[key] + wide if key in totals else wide
        return [totals.get(id(x)) for x in self.trained]

    def _share(self, upstream: Sequence[Tensor | None], tokens: slice) -> list[Tensor | None]:
        return [x if x is None or self.summed else x[tokens] for x in upstream]

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        with (
            chunk_state.keeping_random_state(self.inputs),
            self.state.on_copies(),
            torch.enable_grad(),
        ):
            self.random.restore()
            yield

    @audited
    def joined(self, parts: list[Results]) -> Results:
        """For chunks that stay in autograd's graph."""
        if not self.summed:
            return tuple(torch.cat(each) for each in zip(*parts, strict=True))
        collected = _Collected(0, summed=True)
        for each in parts:
            collected.add(slice(None), each)
        return collected.results()

    def in_checkpoints(self) -> Results:
        """Starts again, and leaves each chunk in autograd's graph."""
        self.random.restore()
        self.state.roll_back()
        states: dict[int, chunk_state.OwnersState] = {}
        sums = chunk_sums.SumsOfOneBackward(self.trained)
        anchor = chunk_sums.Anchor.apply(sums, self.device, *self.trained)

        def compute(tokens: slice, anchor: Tensor) -> Results:
            self.check_unchanged()
            self.samples.check()
            chunk = Chunk(tokens, sums, anchor)
            if tokens.start not in states:
                states[tokens.start] = chunk_state.OwnersState(self.owners)
                return self.compute(chunk)
            with states[tokens.start].on_copies():
                return self.compute(chunk)

        parts = [checkpoint(compute, x, anchor, use_reentrant=False) for x in self.slices]
        self.end_forward()
        return self.joined(parts)


class _Node(torch.autograd.Function):
    """Puts the results of a loop, which has run already, into the graph."""

    @staticmethod
    def forward(ctx: Any, ran: tuple[_Loop, Results, set[int]], *trained: Tensor) -> Results:
        ctx.loop, results, differentiable = ran
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for n, x in enumerate(results) if n not in differentiable))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        loop = ctx.loop
        if loop is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but the chunked loss has "
                "freed its tensors. Specify retain_graph=True the first time."
            )
        torch_private.unless_graph_is_kept(ctx, lambda: setattr(ctx, "loop", None))
        return None, *loop.backward(upstream)


def run(
    function: ChunkFunction,
    slices: Sequence[slice],
    inputs: Sequence[Tensor | None],
    *,
    summed: bool = False,
    owners: Sequence[Any] = (),
) -> Results:
    """Calls `function` on each chunk, and returns its results over all the tokens.

    Args:
        function: Returns a tuple of tensors, whose first dimension is the chunk's tokens.
        slices: They cover the tokens in order. The first chunk may cut the later ones anew.
        inputs: The tensors that `function` reads through its chunk, and any others that must not
            change before backward.
        summed: `function` returns a tuple of one scalar, and the result is a tuple of their sum,
            in at least float32.
        owners: Modules or other objects whose state `function` uses or changes. A chunk that is
            computed again finds it as it did the first time, and leaves it alone.
    """
    loop = _Loop(function, slices, [x for x in inputs if x is not None], summed, owners)
    if torch_private.is_transformed():
        return loop.joined([loop.compute(DirectChunk(tokens)) for tokens in slices])
    if torch.is_grad_enabled():
        return loop.forward() or loop.in_checkpoints()
    collected = _Collected(slices[-1].stop, summed)
    for tokens in slices:
        collected.add(tokens, loop.compute(Chunk(tokens)))
    return collected.results()
