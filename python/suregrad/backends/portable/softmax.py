"""A softmax's statistics, summed over tiles of logits.

The label's term is kept out of the sums. A confident token's loss is then log1p of the other
entries' sum, and its 1 - p is that sum, so neither is a difference of nearly equal numbers.

A gradient needs exp(z - logsumexp), but the logsumexp is known only after the last tile. So that
one pass will do, each tile's exponentials are written as exp(z - reference), with one reference a
token, and the factor exp(reference - logsumexp) is applied later, to [tokens, D] values. The
reference starts at the label's logit, and moves only if an exponential would exceed exp(headroom).

Tensors with a value for each token are columns, [tokens, 1].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad.backends.interface import Wanted


class SavedStats(NamedTuple):
    """What backward needs to know of each token. "Others" are the entries but its label."""

    nll: Tensor
    logsumexp: Tensor
    entropy: Tensor
    max: Tensor  # the largest logit of the others
    max_logprob: Tensor  # max - logsumexp, which would cancel if it were computed later
    label_slope: Tensor  # of the softcap, at the label's logit
    reference: Tensor  # the exponentials that were written are exp(z - reference)
    reference_logprob: Tensor  # reference - logsumexp
    exact: Tensor  # the sum of the exponentials that were written, before rounding
    rounded: Tensor  # and after


def headroom(dtype: torch.dtype) -> float:
    """How far a logit may exceed its reference. exp(11) is just below the largest float16."""
    return 11.0 if dtype == torch.float16 else 20.0


class Activation(NamedTuple):
    """What turns a block's products into logits."""

    scale: Tensor | float  # a column, if each token has its own
    softcap: float

    def apply(self, values: Tensor, slopes: Tensor | None = None) -> Tensor:
        """Works in place. Under a softcap, `slopes` receives its derivative."""
        if not self.softcap:
            unscaled = not isinstance(self.scale, Tensor) and self.scale == 1
            return values if unscaled else values.mul_(self.scale)
        values.mul_(self.scale / self.softcap)
        if slopes is not None:
            # sech^2 = 4 s (1 - s) with s = sigmoid(-2|x|). Unlike 1 - tanh^2, it does not cancel.
            slopes.copy_(values).abs_().mul_(-2).sigmoid_()
            slopes.addcmul_(slopes, slopes, value=-1).mul_(4)
        return values.tanh_().mul_(self.softcap)


def floor_(exponents: Tensor) -> Tensor:
    """Raises exponents to where exp() is exactly 0, which makes -inf safe to multiply."""
    return exponents.clamp_(min=-800.0)


class RunningStats:
    """A block's running sums over its tiles: the rows of one table, which a kernel can update."""

    def __init__(self, labels: Tensor, dtype: torch.dtype, wanted: Wanted) -> None:
        self.wanted = wanted
        self.table = labels.new_zeros((10, len(labels), 1), dtype=dtype)
        (
            self.max,  # the largest logit of the others
            self.sum_exp,  # the sum of e = exp(z - max) over the others
            self.moment,  # the sum of e * (z - max), for the entropy
            self.top,  # the largest logit of all
            self.smooth,  # the sum of class_weight * (z - top), in which a shared offset cancels
            self.weight,  # the sum of class_weight
            self.label_product,  # as the label's tile had it
            self.reference,  # these three are as in SavedStats
            self.exact,
            self.rounded,
        ) = self.table.unbind()
        for lowest in (self.max, self.top, self.reference):
            lowest.fill_(torch.finfo(dtype).min)
        self.argmax = labels.new_zeros((len(labels), 1))

    def move_reference(self, headroom: float) -> Tensor:
        """Returns what the exponentials that were written before must be multiplied by.

        The reference moves by a multiple of log(2), so that those are not rounded twice. The
        largest exponential then lies between 2^7 and 2^8, which leaves float16 room both ways.
        """
        gap = (self.max - self.reference).clamp_(max=200.0)
        doublings = (gap / math.log(2)).floor_() - 7
        moved = self.max - (gap - doublings * math.log(2))
        return self.set_reference(torch.where(gap > headroom, moved, self.reference))

    def set_reference(self, reference: Tensor) -> Tensor:
        """Returns what the exponentials that were written before must be multiplied by."""
        shrink = (self.reference - reference).exp_()
        self.reference.copy_(reference)
        self.exact.mul_(shrink)
        self.rounded.mul_(shrink)
        return shrink

    def smoothing(self, saved: SavedStats) -> Tensor:
        """The sum of class_weight * -log p."""
        top_nll = torch.where(self.top > self.max, saved.nll, -saved.max_logprob)
        return self.weight * top_nll - self.smooth

    def finish(self, label_product: Tensor, activation: Activation) -> SavedStats:
        slope = torch.ones_like(label_product)
        label = activation.apply(label_product.clone(), slope)
        # An infinite logit has no softmax. Among the others it gives NaN by itself.
        label = label.masked_fill(label == math.inf, math.nan)
        log_sum = self.sum_exp.log()
        odds = (self.max - label) + log_sum  # log(others / label)
        rest = (-odds.abs()).exp().log1p()
        unlikely = odds > 0
        nll = torch.where(unlikely, odds + rest, rest)
        # logsumexp = base + excess. A log-probability subtracts the large one first.
        base = torch.where(unlikely, self.max, label)
        excess = torch.where(unlikely, log_sum + rest, rest)
        logprob, others = floor_(-nll), floor_((self.max - base) - excess)
        entropy = -logprob.exp() * logprob - others.exp() * (self.moment + others * self.sum_exp)
        return SavedStats(
            nll=nll,
            logsumexp=base + excess,
            entropy=entropy,
            max=self.max,
            max_logprob=others,
            label_slope=slope,
            reference=self.reference,
            reference_logprob=(self.reference - base) - excess,
            exact=self.exact,
            rounded=self.rounded,
        )
