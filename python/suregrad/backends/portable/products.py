"""Where cells of logits come from, and where their gradients go: a linear head, or the logits."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from suregrad.backends.interface import Gradients, Problem
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import Targets, TokenGradients, Totals, activate

# With fewer, the errors of rounding logit gradients to 16 bits do not average out.
_LEAST_16_BIT_TOKENS = 32


class Block:
    """Some live tokens, and what is summed for them over the tiles."""

    def __init__(self, part: slice, labels: Tensor) -> None:
        self.part, self.labels = part, labels
        self.hidden: Tensor
        self.terms: TokenGradients
        self.unit: Tensor | None = None  # what float16 gradients are multiplied by
        self.input_sums: Tensor | None = None
        self.exact: Tensor | float = 0.0  # sums of its gradients, before and after rounding
        self.rounded: Tensor | float = 0.0


class Products(Protocol):
    def start_block(self, block: Block) -> None: ...

    def start_tile(self, entries: slice) -> None: ...

    def compute(self, block: Block, out: Tensor) -> None:
        """Fills `out` with the products of the block and the tile."""

    def target_logits(self, block: Block, totals: Totals) -> Tensor: ...

    def propagate(self, block: Block, gradients: Tensor, targets: Targets) -> None:
        """Takes the gradients of the products of the block and the tile, and may overwrite them."""

    def finish_tile(self, first_chunk: bool) -> None: ...

    def finish_block(self, block: Block) -> None: ...


class GivenLogits:
    def __init__(self, problem: Problem, live: LiveTokens, gradients: Gradients) -> None:
        self._input, self._live, self._gradient = problem.input, live, gradients.input
        self._entries = slice(0)

    def start_block(self, block: Block) -> None:
        pass

    def start_tile(self, entries: slice) -> None:
        self._entries = entries

    def compute(self, block: Block, out: Tensor) -> None:
        out.copy_(self._live.read(self._input, block.part, self._entries))

    def target_logits(self, block: Block, totals: Totals) -> Tensor:
        return totals.target

    def propagate(self, block: Block, gradients: Tensor, targets: Targets) -> None:
        assert self._gradient is not None
        self._live.write(self._gradient, block.part, gradients, self._entries)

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
        self, problem: Problem, live: LiveTokens, gradients: Gradients, dtype: torch.dtype
    ) -> None:
        assert problem.linear_weight is not None
        self._problem, self._live, self._gradients = problem, live, gradients
        self._weight, self._dtype = problem.linear_weight, dtype
        precision = problem.round_to or problem.input.dtype
        self._narrow = (
            precision.itemsize == 2
            and sums_16_bit_in_float32(problem.input.device, precision)
            and live.count >= _LEAST_16_BIT_TOKENS
        )
        self._operand_dtype = precision if self._narrow else dtype
        self._entries = slice(0)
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
        return mean.masked_fill(~(2 * mean * mean > (sample * sample).mean(0)), 0).to(
            self._operand_dtype
        )

    @functools.cached_property
    def _tile(self) -> Tensor:
        return self._read(self._weight[self._entries], self._operand_dtype)

    @functools.cached_property
    def _centred_tile(self) -> Tensor:
        return self._tile - self._centre

    def start_block(self, block: Block) -> None:
        block.hidden = self._read(
            self._live.read(self._problem.input, block.part), self._operand_dtype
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
        if self._problem.linear_bias is not None:
            out.add_(self._read(self._problem.linear_bias[self._entries], self._dtype))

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

    def propagate(self, block: Block, gradients: Tensor, targets: Targets) -> None:
        wanted = self._gradients
        if wanted.linear_bias is not None:
            self._bias_sums = _add(self._bias_sums, gradients.sum(0))
        if wanted.input is not None and self._problem.softcap:
            block.exact = block.exact + gradients.sum(1, keepdim=True)
        if self._operand_dtype == torch.float16:
            gradients.mul_(self._unit(block))
        operand = gradients.to(self._operand_dtype)
        if wanted.input is not None:
            block.input_sums = _add(block.input_sums, self._multiply(operand, self._centred_tile))
            if self._narrow:
                block.rounded = block.rounded + operand.sum(1, keepdim=True, dtype=self._dtype)
        if wanted.linear_weight is not None:
            sums = self._multiply(operand.t(), block.hidden)
            if self._narrow:
                # The target's term is most of the gradient, so what rounding took from it is added.
                lost = gradients.gather(1, targets.columns) - operand.gather(1, targets.columns)
                sums.index_add_(0, targets.columns[:, 0], block.hidden * (lost * targets.here))
            self._weight_sums = _add(
                self._weight_sums, sums if block.unit is None else sums.div_(block.unit)
            )

    def _unit(self, block: Block) -> Tensor:
        """Brings a block's gradients to the top of float16's range, so small ones survive."""
        if block.unit is None:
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
