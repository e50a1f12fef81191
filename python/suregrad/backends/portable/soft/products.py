"""The matrix products of a soft-target loss: logits from a head, and gradients from theirs."""

import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.backends.planner.soft import SoftPlan
from suregrad.backends.portable import matmul
from suregrad.backends.portable.head import common_part, sample_rows
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import Activation
from suregrad.backends.soft import SoftGradients, SoftProblem


class Tokens(LiveTokens):
    """The tokens that are computed. In a CUDA graph the ignored ones are among them."""

    def __init__(self, problem: SoftProblem) -> None:
        labels = problem.labels
        super().__init__(labels, len(labels) if problem.live is None else problem.live)
        self._ignored = (labels < 0)[:, None] if problem.live is None else None

    def ignored(self, part: slice) -> Tensor | None:
        return None if self._ignored is None else self._ignored[part]

    def masked(self, values: Tensor, part: slice, fill: float = 0) -> Tensor:
        """`values` has a row for each token. An ignored token's may hold anything, even NaN."""
        ignored = self.ignored(part)
        return values if ignored is None else values.masked_fill(ignored, fill)


class HeadReader:
    """Makes tiles of one head's logits, scaled but not yet capped."""

    def __init__(self, head: Head, tokens: Tokens, plan: SoftPlan, operand: torch.dtype) -> None:
        self.head, self.tokens, self.dtype, self.operand_dtype = head, tokens, plan.dtype, operand
        self._entries = slice(0, 0)
        self._rows = head.input.new_empty(0)

    def rounded(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Rounds `values` as autocast would, and converts them to `dtype`."""
        return values.to(self.head.round_to or values.dtype).to(dtype)

    def scale(self, part: slice) -> Activation:
        activation = self.tokens.activation(self.head, part, self.tokens.ignored(part), self.dtype)
        return activation._replace(softcap=0.0)

    def hidden(self, part: slice) -> Tensor:
        """[tokens, D]"""
        values = self.rounded(self.tokens.read(self.head.input, part), self.operand_dtype)
        return self.tokens.masked(values, part)

    def rows(self, entries: slice) -> Tensor:
        """[entries, D] of the head. The last ones are remembered."""
        assert self.head.linear_weight is not None
        if entries != self._entries:
            self._entries = entries
            self._rows = self.rounded(self.head.linear_weight[entries], self.operand_dtype)
        return self._rows

    def fill(self, part: slice, entries: slice, out: Tensor) -> Tensor:
        """`out` is [tokens, entries]."""
        if self.head.linear_weight is None:
            out.copy_(self.tokens.masked(self.tokens.read(self.head.input, part, entries), part))
        else:
            matmul.multiply(self.hidden(part), self.rows(entries).t(), out)
        if self.head.linear_bias is not None:
            out += self.rounded(self.head.linear_bias[entries], self.dtype)
        return self.scale(part).apply(out)

    def precise(self, part: slice, entry: Tensor) -> Tensor:
        """One logit a token, as a pairwise sum. Its error is a confident token's relative error."""
        assert self.head.linear_weight is not None
        rows = self.rounded(self.head.linear_weight.index_select(0, entry[:, 0]), self.dtype)
        products = rows.mul_(self.hidden(part)).sum(1, keepdim=True)
        if self.head.linear_bias is not None:
            products += self.rounded(self.head.linear_bias[entry], self.dtype)
        return self.scale(part).apply(products)


class GradientWriter:
    """Multiplies tiles of the logits' gradient out. The head's gradients must start as zeros."""

    def __init__(self, reader: HeadReader, out: SoftGradients, chunk: slice, centred: bool) -> None:
        self._reader, self._out, self._chunk = reader, out, chunk
        self._weight_sums: Tensor | None = None  # [entries, D], over the chunk's blocks
        self._bias_sums: Tensor | None = None  # [entries]
        self._input_sums: Tensor | None = None  # [the chunk's tokens, D]
        self._centre: Tensor | None = None
        weight = reader.head.linear_weight
        if weight is not None and out.input is not None:
            shape = chunk.stop - chunk.start, weight.shape[1]
            self._input_sums = weight.new_zeros(shape, dtype=reader.dtype)
            if centred:
                sample = reader.rounded(sample_rows(weight), reader.dtype)
                self._centre = common_part(sample).to(reader.operand_dtype)

    def start_entries(self, entries: slice) -> None:
        self._entries, weight = entries, self._out.linear_weight
        if self._input_sums is not None:
            rows = self._reader.rows(entries)
            self._centred_rows = rows if self._centre is None else rows - self._centre
        in_place = weight is not None and weight.dtype == self._reader.dtype
        self._in_place = in_place and weight is not None and weight.is_contiguous()
        self._weight_sums = weight[entries] if weight is not None and self._in_place else None
        self._bias_sums = None

    def add(self, part: slice, tile: Tensor) -> None:
        """`tile` is the gradient of the products, [tokens, entries]."""
        reader, out = self._reader, self._out
        if reader.head.linear_weight is None:
            if out.input is not None:
                reader.tokens.write(out.input, part, tile, self._entries)
            return
        if out.linear_bias is not None:
            sums = tile.sum(0)
            self._bias_sums = sums if self._bias_sums is None else self._bias_sums.add_(sums)
        operand, factor = _as_operand(tile, reader.operand_dtype)
        if self._input_sums is not None:
            sums = self._input_sums[part.start - self._chunk.start : part.stop - self._chunk.start]
            _accumulate(sums, operand, self._centred_rows, factor)
            # Without a softcap a row of the gradient sums to 0, so the common part cancels.
            if self._centre is not None and reader.head.softcap:
                sums.addcmul_(tile.sum(1, keepdim=True), self._centre.to(reader.dtype))
        if out.linear_weight is not None:
            hidden = reader.hidden(part)
            self._weight_sums = _accumulate(self._weight_sums, operand.t(), hidden, factor)

    def finish_entries(self) -> None:
        out = self._out
        if out.linear_weight is not None and self._weight_sums is not None and not self._in_place:
            out.linear_weight[self._entries].add_(self._weight_sums)
        if out.linear_bias is not None and self._bias_sums is not None:
            out.linear_bias[self._entries].add_(self._bias_sums)

    def finish(self, totals: Tensor | None) -> None:
        """`totals` is the sum of each row of the gradient, if that is known not to be 0."""
        sums, reader = self._input_sums, self._reader
        if sums is None or self._out.input is None:
            return
        if self._centre is not None and totals is not None and not reader.head.softcap:
            sums.addcmul_(totals, self._centre.to(reader.dtype))
        reader.tokens.write(self._out.input, self._chunk, sums)


def _as_operand(tile: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A tile for float16 is brought to the top of that range, and the 0-d factor undoes that."""
    if dtype != torch.float16:
        return tile.to(dtype), None
    factor = tile.abs().nan_to_num_(0, 0).amax().clamp_(min=1e-30) / 2.0**15
    return (tile / factor).to(dtype), factor


def _accumulate(sums: Tensor | None, left: Tensor, right: Tensor, factor: Tensor | None) -> Tensor:
    if factor is None:
        return matmul.accumulate(sums, left, right)
    product = matmul.multiply(left, right).mul_(factor)
    return product if sums is None else sums.add_(product)
