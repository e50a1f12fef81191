"""Where cells of logits come from, and where their gradients go: a linear head, or the logits."""

import functools
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.interface import Gradients, Problem
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import TokenGradients, Totals, activate

# With fewer, the errors of rounding logit gradients to 16 bits do not average out.
_LEAST_16_BIT_TOKENS = 32


class Block:
    """Some live tokens, and what is summed for them over the tiles."""

    def __init__(self, part: slice, labels: Tensor) -> None:
        self.part, self.labels = part, labels
        self.hidden: Tensor
        self.terms: TokenGradients
        self.unit: Tensor | None = None  # what float16 gradients are multiplied by
        self.by_label: tuple[Tensor, list[int]] | None = None  # its tokens in that order, and those
        self.input_sums: Tensor | None = None
        self.exact: Tensor | float = 0.0  # sums of its gradients, before and after rounding
        self.rounded: Tensor | float = 0.0


class CellGradients(NamedTuple):
    """Of a cell's products. The functions give a column each, and are called only if need be."""

    values: Tensor  # in `gradient_dtype`, times the block's unit
    exact: Callable[[], Tensor]  # each row's sum, before the unit and the rounding
    rounded: Callable[[], Tensor]  # each row's sum of `values`
    lost: Callable[[], tuple[Tensor, Tensor]]  # each target's column, and what rounding took


class Products(Protocol):
    gradient_dtype: torch.dtype

    def unit(self, block: Block) -> Tensor | None:
        """What the block's gradients are multiplied by before they are rounded."""

    def bias(self) -> Tensor | None:
        """Of the tile."""

    def start_block(self, block: Block) -> None: ...

    def start_tile(self, entries: slice) -> None: ...

    def compute(self, block: Block, out: Tensor) -> None:
        """Fills `out` with the products of the block and the tile."""

    def target_logits(self, block: Block, totals: Totals) -> Tensor: ...

    def propagate(self, block: Block, gradients: CellGradients) -> None:
        """Takes the gradients of the products of the block and the tile."""

    def finish_tile(self, first_chunk: bool) -> None: ...

    def finish_block(self, block: Block) -> None: ...


class GivenLogits:
    def __init__(self, problem: Problem, live: LiveTokens, gradients: Gradients) -> None:
        self._input, self._live, self._gradient = problem.input, live, gradients.input
        self._entries = slice(0)
        self.gradient_dtype = (problem.input if gradients.input is None else gradients.input).dtype

    def unit(self, block: Block) -> Tensor | None:
        return None

    def bias(self) -> Tensor | None:
        return None

    def start_block(self, block: Block) -> None:
        pass

    def start_tile(self, entries: slice) -> None:
        self._entries = entries

    def compute(self, block: Block, out: Tensor) -> None:
        out.copy_(self._live.read(self._input, block.part, self._entries))

    def target_logits(self, block: Block, totals: Totals) -> Tensor:
        return totals.target

    def propagate(self, block: Block, gradients: CellGradients) -> None:
        assert self._gradient is not None
        self._live.write(self._gradient, block.part, gradients.values, self._entries)

    def finish_tile(self, first_chunk: bool) -> None:
        pass

    def finish_block(self, block: Block) -> None:
        pass


@functools.cache
def sums_16_bit_in_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch.mm can take this dtype and give a result that was never rounded to it."""
    if device.type == "cpu":
        return False
    try:
        row = torch.tensor([[1.0, 2.0**-12] * 8], dtype=dtype, device=device)
        result = torch.mm(row, torch.ones_like(row).t(), out_dtype=torch.float32)
        return result.dtype == torch.float32 and result.item() == 8 + 2.0**-9
    except (RuntimeError, TypeError):
        return False


class LinearHead:
    """Products run on 16-bit operands where the device sums them in float32, else on upcast tiles.

    What the weight's rows have in common, such as a large offset of every logit, must cancel in
    the input's gradient, so it is subtracted from them first. With 16-bit operands, the target's
    coefficient also takes up the rounding of all the others.
    """

    def __init__(
        self,
        problem: Problem,
        live: LiveTokens,
        gradients: Gradients,
        dtype: torch.dtype,
        may_wait: bool,
    ) -> None:
        """With `may_wait`, a few small transfers to the host spare each tile needless passes."""
        self._may_wait = may_wait
        assert problem.linear_weight is not None
        self._problem, self._live, self._gradients = problem, live, gradients
        self._weight, self._dtype = problem.linear_weight, dtype
        precision = problem.round_to or problem.input.dtype
        self._narrow = (
            precision.itemsize == 2
            and sums_16_bit_in_float32(problem.input.device, precision)
            and live.count >= _LEAST_16_BIT_TOKENS
        )
        self.gradient_dtype = precision if self._narrow else dtype
        self._entries = slice(0, 0)
        self._weight_sums: Tensor | None = None
        self._bias_sums: Tensor | None = None

    def _read(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(self._problem.round_to or values.dtype).to(dtype)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return (
            torch.mm(left, right, out_dtype=self._dtype) if self._narrow else torch.mm(left, right)
        )

    def _label_rows(self, block: Block) -> Tensor:
        return self._read(self._weight.index_select(0, block.labels), self._dtype)

    @functools.cached_property
    def _centre(self) -> Tensor:
        """The mean of a sample of rows, in those columns where it outweighs their spread."""
        sample = self._read(self._weight[:: -(-len(self._weight) // 32)], self._dtype)
        mean = sample.mean(0)
        outweighs = 2 * mean * mean > (sample * sample).mean(0)
        return mean.masked_fill(~outweighs, 0).to(self.gradient_dtype)

    @functools.cached_property
    def _tile(self) -> Tensor:
        return self._read(self._weight[self._entries], self.gradient_dtype)

    @functools.cached_property
    def _centred_tile(self) -> Tensor:
        return self._tile - self._centre if self._has_centre else self._tile

    @functools.cached_property
    def _has_centre(self) -> bool:
        return not self._may_wait or bool(self._centre.any())

    def _labelled_here(self, block: Block) -> Tensor | slice:
        """The block's tokens whose label may lie in the tile."""
        if not self._may_wait:
            return slice(None)
        if block.by_label is None:
            labels, order = block.labels.sort(stable=True)
            block.by_label = order, labels.tolist()
        order, ascending = block.by_label
        start, stop = (bisect_left(ascending, x) for x in (self._entries.start, self._entries.stop))
        return order[start:stop]

    def start_block(self, block: Block) -> None:
        if self._gradients.input is not None:  # any transfer comes before the long work is queued
            _ = self._has_centre
        if self._narrow and any(each is not None for each in self._gradients[1:]):
            self._labelled_here(block)
        block.hidden = self._read(
            self._live.read(self._problem.input, block.part), self.gradient_dtype
        )

    def start_tile(self, entries: slice) -> None:
        self._entries = entries
        for name in ("_tile", "_centred_tile"):
            vars(self).pop(name, None)

    def compute(self, block: Block, out: Tensor) -> None:
        if self._narrow:
            torch.mm(block.hidden, self._tile.t(), out_dtype=self._dtype, out=out)
        else:
            torch.mm(block.hidden, self._tile.t(), out=out)

    def bias(self) -> Tensor | None:
        bias = self._problem.linear_bias
        return None if bias is None else self._read(bias[self._entries], self._dtype)

    def target_logits(self, block: Block, totals: Totals) -> Tensor:
        """A confident token's loss has this number's absolute error as its relative error, and a
        pairwise sum has less of it than a matrix product."""
        products = self._label_rows(block).mul_(block.hidden).sum(1, keepdim=True)
        if self._problem.linear_bias is not None:
            bias = self._problem.linear_bias.index_select(0, block.labels)
            products += self._read(bias, self._dtype)[:, None]
        precise = activate(products, self._problem)
        # Matrix units truncate their sums. That bias cancels between logits of like size.
        return (
            torch.where(precise > totals.max, precise, totals.target) if self._narrow else precise
        )

    def propagate(self, block: Block, gradients: CellGradients) -> None:
        wanted, operand = self._gradients, gradients.values
        if wanted.input is not None:
            block.input_sums = _add(block.input_sums, self._multiply(operand, self._centred_tile))
            if self._problem.softcap:
                block.exact = block.exact + gradients.exact()
            if self._narrow:
                block.rounded = block.rounded + gradients.rounded()
        # The target's term is most of a row's gradient, so what rounding took from it is added.
        trains_head = wanted.linear_weight is not None or wanted.linear_bias is not None
        lost = gradients.lost() if self._narrow and trains_head else None

        def finished(sums: Tensor, factors: Tensor | None = None) -> Tensor:
            if lost is not None:
                here = self._labelled_here(block)
                terms = lost[1][here] if factors is None else lost[1][here] * factors[here]
                sums.index_add_(0, lost[0][here], terms)
            return sums if block.unit is None else sums.div_(block.unit)

        if wanted.linear_weight is not None:
            sums = finished(self._multiply(operand.t(), block.hidden), block.hidden)
            self._weight_sums = _add(self._weight_sums, sums)
        if wanted.linear_bias is not None:
            sums = finished(operand.sum(0, dtype=self._dtype)[:, None])
            self._bias_sums = _add(self._bias_sums, sums[:, 0])

    def unit(self, block: Block) -> Tensor | None:
        """Brings a block's gradients to the top of float16's range, so small ones survive."""
        if block.unit is None and self.gradient_dtype == torch.float16:
            classes = self._problem.class_weight
            bound = block.terms.bound(
                1.0 if classes is None else classes.abs().amax().to(self._dtype)
            )
            block.unit = 2.0**15 / bound.clamp(min=1e-30)
        return block.unit

    def finish_tile(self, first_chunk: bool) -> None:
        wanted = self._gradients
        for gradient, sums in (
            (wanted.linear_weight, self._weight_sums),
            (wanted.linear_bias, self._bias_sums),
        ):
            if gradient is not None and sums is not None:
                rows = gradient[self._entries]
                (rows.copy_ if first_chunk else rows.add_)(sums)
        self._weight_sums = self._bias_sums = None

    def finish_block(self, block: Block) -> None:
        sums, block.input_sums = block.input_sums, None
        if sums is None or self._gradients.input is None:
            return
        total = block.exact if self._problem.softcap else block.terms.total
        assert isinstance(total, Tensor)
        if self._narrow:
            unit = 1.0 if block.unit is None else block.unit
            rows = self._label_rows(block).sub_(self._centre)
            sums.div_(unit).addcmul_(total - block.rounded / unit, rows)
        sums.addcmul_(total, self._centre.to(self._dtype))
        self._live.write(self._gradients.input, block.part, sums)


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)
