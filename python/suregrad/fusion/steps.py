"""The steps that lead from a head's hidden states to some rows of deferred logits.

Each step gives a matrix, [tokens, width], for any row numbers that it is asked for. So a chain of
steps can run on one chunk of tokens at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad.fusion.calls import Unchanged
from suregrad.fusion.head_call import ThreadState
from suregrad.fusion.sources import Source
from suregrad.losses.chunk_loop import Chunk

Compute = Callable[[Tensor, "Reader"], Any]  # takes row numbers, [tokens]


class Step:
    def __init__(
        self,
        compute: Compute,
        token_bytes: int,
        inputs: Sequence["Step"] = (),
        reads: Sequence[Tensor] = (),
        source: Source | None = None,
    ) -> None:
        """
        Args:
            token_bytes: The size of the result, for each token.
            inputs: The steps that `compute` asks the reader for.
            reads: The real tensors that it reads through the reader's chunk.
            source: The head's call, in the first step of a chain.
        """
        self.compute, self.token_bytes = compute, token_bytes
        self.reads, self.source = Unchanged(reads), source
        self.earlier = list(dict.fromkeys(x for each in inputs for x in each.chain()))

    def chain(self) -> list["Step"]:
        return [*self.earlier, self]

    def sources(self) -> list[Source]:
        return [each.source for each in self.chain() if each.source is not None]

    def bytes_per_token(self) -> int:
        """Every step's result and its gradient, and two temporaries."""
        sizes = [each.token_bytes for each in self.chain()]
        return 2 * sum(sizes) + 2 * max(sizes)


def token_bytes(width: int, dtype: torch.dtype) -> int:
    """Kernels on 16-bit values often work in float32."""
    return width * max(dtype.itemsize, 4)


def first_step(source: Source) -> Step:
    def compute(rows: Tensor, reader: Reader) -> Tensor:
        hidden, *weights = reader.operands[source]
        with source.state.restored_for_reading():
            return source.run_chunk([reader.chunk.rows(hidden, rows), *weights], reader.chunk)

    return Step(compute, token_bytes(source.meta.shape[-1], source.meta.dtype), source=source)


def as_recorded(device: torch.device, compute: Compute) -> Compute:
    """`compute` will run under the autocast and the grad mode of this moment."""
    state = ThreadState.current(device)

    def restored(rows: Tensor, reader: Reader) -> Any:
        with state.restored_for_reading():
            return compute(rows, reader)

    def detached(rows: Tensor, reader: Reader) -> Any:
        # Its inputs are computed with gradients, as another step may share them.
        with state._replace(grad=True).restored_for_reading():
            result = compute(rows, reader)
        return result.detach() if isinstance(result, Tensor) else [x.detach() for x in result]

    return restored if state.grad else detached


class Reader:
    """Runs steps on one chunk. A step that several others read runs once."""

    def __init__(self, chunk: Chunk, operands: Mapping[Source, Sequence[Tensor]]) -> None:
        """The first of each source's `operands` is its hidden states, [all tokens, hidden]."""
        self.chunk, self.operands = chunk, operands
        self._known: dict[tuple[int, int], tuple[Any, Tensor]] = {}

    def _once(self, owner: Any, rows: Tensor, compute: Callable[[], Any]) -> Any:
        if (key := (id(owner), id(rows))) not in self._known:
            self._known[key] = compute(), rows  # kept alive, so that its id stays its own
        return self._known[key][0]

    def result(self, step: Step, rows: Tensor) -> Any:
        return self._once(step, rows, lambda: step.compute(rows, self))

    def looked_up(self, table: Tensor, rows: Tensor) -> Tensor:
        """`table` has a row number for each token."""
        found: Tensor = self._once(table, rows, lambda: table.take(rows))
        return found
