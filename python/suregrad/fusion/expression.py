"""What a tensor of deferred logits stands for: a chain of steps, and which rows of it go where."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from suregrad.backends import devices
from suregrad.fusion import steps
from suregrad.fusion.calls import StandsForTensor
from suregrad.fusion.epilogue import Epilogue
from suregrad.fusion.head_call import Settings
from suregrad.fusion.sources import LinearSource, Source
from suregrad.fusion.steps import Reader, Step
from suregrad.losses import chunk_loop
from suregrad.losses.chunk_loop import Chunk

# Takes the flat positions of some tokens, and gives their logits, [tokens, vocab].
LogitsOf = Callable[[Tensor | slice, Chunk], Tensor]


@dataclass(eq=False, frozen=True)
class Expression(StandsForTensor):
    step: Step
    meta: Tensor  # a meta tensor with the logits' shape, strides and dtype
    # The dimension along which a row of `step` lies. None in a view of a single column.
    row_dim: int | None
    # For each token, its row of `step`. It has the logits' shape, but size 1 along `row_dim`.
    rows: Tensor
    rows_in_order: bool  # `rows` is known to be 0, 1, 2, ... over all the rows of `step`
    differentiable: bool
    epilogue: Epilogue | None = None  # the steps after the head, if the kernels can do them
    added_bias: Tensor | None = None  # [vocab], which they add before the epilogue
    log_softmax_scale: float = 0.0  # unless it is 0, the values are a log_softmax times this
    softmax_of: "Expression | None" = None  # if the values are that expression's softmax
    factors: tuple["Expression", ...] = ()  # if the values are the product of two expressions
    # If the values are a `torch.stack`: its parts side by side in a row, and the new dimension.
    stacked: "tuple[Expression, int] | None" = None
    # The kernels' statistics. Expressions that differ only by a scale or a cast share the dict.
    cached_stats: dict[bool, Any] = field(default_factory=dict)

    @classmethod
    def of_source(cls, source: Source) -> "Expression":
        token_shape = source.meta.shape[:-1]
        return cls(
            steps.first_step(source),
            source.meta,
            row_dim=len(token_shape),
            rows=torch.arange(token_shape.numel(), device=source.device).view(*token_shape, 1),
            rows_in_order=True,
            differentiable=source.state.grad and any(x.requires_grad for x in source.tensors()),
            epilogue=Epilogue() if isinstance(source, LinearSource) else None,
        )

    @property
    def vocab_dim(self) -> int:
        assert self.row_dim is not None, "only views take a single column"
        return self.row_dim

    @property
    def vocab(self) -> int:
        return 1 if self.row_dim is None else self.meta.shape[self.row_dim]

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The logits' shape without the vocabulary."""
        return tuple(size for dim, size in enumerate(self.meta.shape) if dim != self.row_dim)

    @property
    def device(self) -> torch.device:
        return self.rows.device

    @property
    def settings(self) -> Settings:
        return self.step.sources()[0].fusion.settings

    @property
    def memory_budget(self) -> int:
        given = self.settings.memory_budget
        return devices.default_budget(self.device) if given is None else given

    def empty(self, *shape: int) -> Tensor:
        """A real tensor with the logits' dtype and device, and no elements.

        An operation on it shows which dtype torch would give, autocast included.
        """
        return torch.empty(shape or (0,), dtype=self.meta.dtype, device=self.device)

    # ---- Recording -------------------------------------------------------------------------------

    def moved(self, meta: Tensor, row_dim: int | None, rows: Tensor) -> "Expression":
        """The same rows of values, for other tokens or in other places."""
        in_order = self.rows_in_order and rows.numel() == self.rows.numel()
        in_order = in_order and rows.is_contiguous() and rows.data_ptr() == self.rows.data_ptr()
        if in_order and rows.shape == self.rows.shape:
            rows = self.rows
        moved = dataclasses.replace(
            self,
            meta=meta,
            row_dim=row_dim,
            rows=rows,
            rows_in_order=in_order,
            softmax_of=None,
            factors=(),
            cached_stats={},
        )
        # A view that is taken with gradients off gets none.
        return moved if torch.is_grad_enabled() or not self.differentiable else moved.detached()

    def then(self, on_rows: Callable[[Tensor], Tensor], meta: Tensor, **known: Any) -> "Expression":
        """One more step, from [tokens, vocab] to [tokens, width]. `known` gives optional fields."""
        before, width = self.step, 1 if self.row_dim is None else meta.shape[self.row_dim]
        compute = steps.as_recorded(self.device, lambda rows, x: on_rows(x.result(before, rows)))
        step = Step(compute, steps.token_bytes(width, meta.dtype), [before])
        differentiable = self.differentiable and torch.is_grad_enabled()
        if known.get("epilogue"):
            known["added_bias"] = self.added_bias
        fields = step, meta, self.row_dim, self.rows, self.rows_in_order, differentiable
        return Expression(*fields, **known)

    def detached(self) -> "Expression":
        before = self.step
        step = Step(lambda rows, reader: reader.result(before, rows).detach(), 0, [before])
        unknown: dict[str, Any] = {"softmax_of": None, "factors": (), "cached_stats": {}}
        return dataclasses.replace(self, step=step, differentiable=False, **unknown)

    # ---- Reading ---------------------------------------------------------------------------------

    @contextlib.contextmanager
    def reading(self, *also: Tensor) -> Iterator[None]:
        """Surrounds any computation of a result from the head's tensors, and from `also`."""
        differentiable = self.differentiable or any(x.requires_grad for x in also)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(differentiable and torch.is_grad_enabled()))
            for source in self.step.sources():
                stack.enter_context(source.readable())
            yield

    def chunk_reader(self) -> tuple[LogitsOf, list[Tensor]]:
        """A function for `chunk_loop`, and the tensors that it reads. Call it within `reading`."""
        step, rows, operands = self.step, self.rows.reshape(-1), {}
        rows = rows.clone() if rows.is_inference() else rows  # autograd may have to save it
        for source in step.sources():
            needed = torch.is_grad_enabled() and self.differentiable
            hidden, *weights = source.tensors() if needed else source.detached_tensors()
            operands[source] = [hidden.reshape(-1, hidden.shape[-1]), *weights]

        def logits_of(positions: Tensor | slice, chunk: Chunk) -> Tensor:
            return Reader(chunk, operands).result(step, rows[positions])  # type: ignore[no-any-return]

        read = [x for each in step.chain() for x in each.reads.checked()]
        return logits_of, [x for tensors in operands.values() for x in tensors] + read

    def bytes_per_token(self) -> int:
        """A budget that is too small for one token gets one token at a time."""
        return max(min(self.step.bytes_per_token(), self.memory_budget), 1)

    def by_chunks(
        self, function: Callable[[Any, Chunk], tuple[Tensor, ...]], *also: Tensor
    ) -> tuple[Tensor, ...]:
        """Results for all the flattened tokens, from a function of one chunk's logits.

        `also` lists the tensors that the function reads through its chunk.
        """
        tokens, size = self.rows.numel(), self.bytes_per_token()
        slices = chunk_loop.chunks_within(self.memory_budget, tokens, size, self.device)
        with self.reading(*also):
            logits_of, inputs = self.chunk_reader()
            return chunk_loop.run(
                lambda chunk: function(logits_of(chunk.tokens, chunk), chunk),
                slices,
                [*inputs, *also],
            )

    def unflattened(self, values: Tensor) -> Tensor:
        """[tokens, width] with its rows along `row_dim`, or [tokens] in the tokens' shape."""
        if values.ndim == 1 or self.row_dim is None:
            return values.reshape(self.token_shape)
        return values.reshape(*self.token_shape, values.shape[1]).movedim(-1, self.row_dim)

    def values(self) -> Tensor:
        """These logits as a real tensor, which shares no memory with any other."""
        return self.unflattened(*self.by_chunks(lambda logits, chunk: (logits,))).contiguous()
