"""What is done to a tile of a soft-target loss, and how torch operations do it.

A tile holds logits before the softcap. With x = z - max and R the sum of exp(x) over all entries
but the row's top one, log p = x - log1p(R). So a confident token's 1 - p never comes from a
subtraction. Tensors with a value for each token are columns, [tokens, 1].

A divergence is summed as terms that are all positive, so that nothing cancels when the two
distributions nearly agree: KL(a || b) = sum_v a log(a / b) - a + b.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.portable.softmax import Activation, floor_
from suregrad.backends.soft import SoftProblem


class RowStats(NamedTuple):
    """What backward needs to know of each token."""

    top: Tensor  # of int64: the entry with the largest logit
    max: Tensor  # that logit
    log_sum: Tensor  # log1p(R)
    teacher_top: Tensor  # these three are the teacher's
    teacher_max: Tensor
    teacher_log_sum: Tensor
    entropy: Tensor
    # With probabilities, the sums of the weighted targets: of the other entries, and of all. With
    # a teacher, the student's own term of the divergence: KL(s || t), or KL(s || mixture).
    others: Tensor
    total: Tensor


class Logits(NamedTuple):
    """A tile of one head's logits."""

    values: Tensor  # [tokens, entries], before the softcap. They are not written.
    softcap: float
    top: Tensor  # the top entry's column, which may lie outside the tile
    max: Tensor
    log_sum: Tensor


class Terms(NamedTuple):
    """The gradient of a logit, with x = z - max, is `top_value` at the top entry, and elsewhere

        exp(x) * (constant + linear * x) - of_loss * target

    To both is added `of_loss` times the gradient of the divergence.
    """

    constant: Tensor
    linear: Tensor
    top_value: Tensor
    of_loss: Tensor
    own_divergence: Tensor  # RowStats.total


class SoftPasses(Protocol):
    """Sums come as [number of sums, tokens, 1], and leave out the top entry unless they say so."""

    def __init__(self, problem: SoftProblem) -> None: ...

    def moments(self, tile: Logits) -> Tensor:
        """The sums of exp(x), exp(x) * x, exp(x)^2 and x."""

    def cross_entropy(self, tile: Logits, targets: Tensor) -> Tensor:
        """The sums of target * x and of target."""

    def divergence(self, tile: Logits, teacher: Logits) -> Tensor:
        """Over all entries, the teacher's and the student's KL from the other, or the mixture."""

    def gradient(
        self, tile: Logits, terms: Terms, targets: Tensor | None, teacher: Logits | None
    ) -> Tensor:
        """[tokens, entries], times the softcap's slope."""


def _is_top(tile: Logits) -> Tensor:
    return torch.arange(tile.values.shape[1], device=tile.top.device) == tile.top


def shifted(tile: Logits, slopes: Tensor | None = None) -> Tensor:
    """x = z - max. It is exactly 0 at the top, even if the product was computed again."""
    z = Activation(1.0, tile.softcap).apply(tile.values.clone(), slopes)
    return z.sub_(tile.max).masked_fill_(_is_top(tile), 0)


def _excess(a: Tensor, b: Tensor, log_ratio: Tensor) -> Tensor:
    """a log(a / b) - a + b. Near a = b it is b times the series of r exp(r) - exp(r) + 1."""
    series = torch.zeros_like(a)
    for power in range(8, 1, -1):
        series.mul_(log_ratio).add_((power - 1) / math.factorial(power))
    series.mul_(log_ratio).mul_(log_ratio).mul_(b)
    direct = floor_(log_ratio.clone()).mul_(a).sub_(a).add_(b)
    direct.masked_fill_(log_ratio == math.inf, math.inf)  # even if `a` has underflowed
    return torch.where(
        log_ratio.abs() < (0.01 if a.dtype == torch.float64 else 0.5), series, direct
    )


class _Pair:
    """A tile of the student's probabilities `s` and the teacher's `t`, with gap = log(t / s)."""

    def __init__(self, x: Tensor, tile: Logits, teacher: Logits) -> None:
        other = shifted(teacher)
        self.gap = (other - x).masked_fill_(other == x, 0)  # both may be -inf
        self.gap -= teacher.log_sum - tile.log_sum
        self.teacher_leads = self.gap > 0
        larger = torch.where(self.teacher_leads, other.sub_(teacher.log_sum), x - tile.log_sum)
        self.larger, self.log_ratio = larger.exp_(), -self.gap.abs()
        self.s, self.t = self.by_side(self.larger, self.larger * self.log_ratio.exp())

    def by_side(self, of_larger: Tensor, of_smaller: Tensor) -> tuple[Tensor, Tensor]:
        """The student's value and the teacher's."""
        leads = self.teacher_leads
        return torch.where(leads, of_smaller, of_larger), torch.where(leads, of_larger, of_smaller)

    def mixture(self, beta: float) -> tuple[Tensor, Tensor, Tensor]:
        """m = beta * t + (1 - beta) * s, then log(s / m) and log(t / m)."""
        new = self.larger.new_full
        of_larger = torch.where(self.teacher_leads, new((), beta), new((), 1 - beta))
        of_smaller = torch.where(self.teacher_leads, new((), 1 - beta), new((), beta))
        share = of_larger + of_smaller * self.log_ratio.exp()  # m over the larger probability
        shortfall = self.log_ratio.expm1().div_(share)
        above = of_smaller.mul_(shortfall).neg_().log1p_()
        below = of_larger.mul_(shortfall)
        below = torch.where(below > -0.5, below.log1p(), floor_(self.log_ratio.clone()).add_(above))
        return share.mul_(self.larger), *self.by_side(above, below)


class TorchPasses:
    def __init__(self, problem: SoftProblem) -> None:
        self._kind, self._beta = problem.kind, problem.beta

    def moments(self, tile: Logits) -> Tensor:
        x = shifted(tile)
        total, e = x.sum(1), x.exp().masked_fill_(_is_top(tile), 0)
        sums = e.sum(1), floor_(x).mul_(e).sum(1), e.square_().sum(1), total
        return torch.stack(sums)[..., None]

    def cross_entropy(self, tile: Logits, targets: Tensor) -> Tensor:
        weighted = shifted(tile).mul_(targets).masked_fill_(targets == 0, 0)
        others = targets.masked_fill(_is_top(tile), 0)
        return torch.stack([weighted.sum(1), others.sum(1)])[..., None]

    def divergence(self, tile: Logits, teacher: Logits) -> Tensor:
        pair = _Pair(shifted(tile), tile, teacher)
        sums = tile.max.new_zeros(2, len(tile.max))
        if self._kind == "kl":
            sums[0] = _excess(pair.t, pair.s, pair.gap).sum(1)
        elif self._kind == "reverse_kl":
            sums[1] = _excess(pair.s, pair.t, -pair.gap).sum(1)
        else:
            m, student, other = pair.mixture(self._beta)
            sums[0], sums[1] = _excess(pair.t, m, other).sum(1), _excess(pair.s, m, student).sum(1)
        return sums[..., None]

    def _divergence_gradient(self, pair: _Pair, own: Tensor) -> Tensor:
        if self._kind == "kl":  # s - t
            return pair.log_ratio.expm1_().mul_(pair.larger).mul_(pair.gap.sign())
        if self._kind == "reverse_kl":
            return floor_(-pair.gap).sub_(own).mul_(pair.s)
        _, student, _ = pair.mixture(self._beta)
        return student.sub_(own).mul_(pair.s).mul_(1 - self._beta)

    def gradient(
        self, tile: Logits, terms: Terms, targets: Tensor | None, teacher: Logits | None
    ) -> Tensor:
        slopes = torch.empty_like(tile.values) if tile.softcap else None
        x = shifted(tile, slopes)
        values = floor_(x.clone()).mul_(terms.linear).add_(terms.constant).mul_(x.exp())
        if targets is not None:
            values.addcmul_(terms.of_loss, targets, value=-1)
        values = torch.where(_is_top(tile), terms.top_value, values)
        if teacher is not None:
            pair = _Pair(x, tile, teacher)
            values.addcmul_(terms.of_loss, self._divergence_gradient(pair, terms.own_divergence))
        return values if slopes is None else values.mul_(slopes)
