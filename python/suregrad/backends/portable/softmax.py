"""The softmax's arithmetic on cells of logits, in place.

The target's term is kept out of the sums. A confident token's loss is then log1p of the others'
mass and its 1 - p is that mass, so neither is a difference of nearly equal numbers.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad.backends.interface import Coefficients, Problem, Wanted


class Record(NamedTuple):
    """What backward needs to know of each token. "Others" are the entries but its target."""

    nll: Tensor
    logsumexp: Tensor
    entropy: Tensor
    max: Tensor  # the largest logit of the others
    max_logprob: Tensor  # max - logsumexp, which would cancel if it were computed later


class Targets:
    """Where the labels of a block's tokens lie in a tile."""

    def __init__(self, labels: Tensor, entries: slice) -> None:
        offsets = labels[:, None] - entries.start
        # A label in another tile still gets a column, which is read and written back unchanged.
        self.columns = offsets % (entries.stop - entries.start)
        self.here = self.columns == offsets

    def replace(self, values: Tensor, new: Tensor | float) -> Tensor:
        """Overwrites the targets that are here, and returns what was in each token's column."""
        old = values.gather(1, self.columns)
        chosen = (
            torch.where(self.here, new, old)
            if isinstance(new, Tensor)
            else old.masked_fill(self.here, new)
        )
        values.scatter_(1, self.columns, chosen)
        return old


def activate(values: Tensor, problem: Problem, slopes: Tensor | None = None) -> Tensor:
    """Turns products into logits. Under a softcap, `slopes` receives its derivative."""
    if not problem.softcap:
        return values if problem.logit_scale == 1 else values.mul_(problem.logit_scale)
    values.mul_(problem.logit_scale / problem.softcap)
    if slopes is not None:
        # sech^2 = 4 s (1 - s) with s = sigmoid(-2|x|). Unlike 1 - tanh^2, it does not cancel.
        slopes.copy_(values).abs_().mul_(-2).sigmoid_()
        slopes.addcmul_(slopes, slopes, value=-1).mul_(4)
    return values.tanh_().mul_(problem.softcap)


def _floor(exponents: Tensor) -> Tensor:
    """Raises exponents to where exp() is exactly 0, which makes -inf safe to multiply."""
    return exponents.clamp_(min=-800.0)


class Totals:
    """A block's running sums over tiles, as columns. With e = exp(z - max) over the others, `mass`
    is the sum of e and `moment` that of e * (z - max). `smooth` is the sum of
    class_weight * (z - top) over all entries, where an offset that they share has cancelled."""

    def __init__(self, labels: Tensor, dtype: torch.dtype, wanted: Wanted) -> None:
        self.labels, self.wanted = labels, wanted
        zeros = labels.new_zeros((len(labels), 1), dtype=dtype)
        self.mass = self.moment = self.smooth = self.weight = self.target = zeros
        self.max = self.top = torch.full_like(zeros, torch.finfo(dtype).min)
        self.argmax = labels.new_zeros((len(labels), 1))

    def add(self, logits: Tensor, entries: slice, classes: Tensor | None, spare: Tensor) -> None:
        if self.wanted.argmax or self.wanted.smooth:
            self._add_top(logits, entries, classes, spare)
        targets = Targets(self.labels, entries)
        self.target = torch.where(targets.here, targets.replace(logits, -math.inf), self.target)
        new_max = torch.maximum(self.max, logits.amax(1, keepdim=True))
        gap = _floor(self.max - new_max)
        shrink = gap.exp()
        logits.sub_(new_max)
        if self.wanted.entropy:
            moment = _floor(spare.copy_(logits)).mul_(logits.exp_()).sum(1, keepdim=True)
            self.moment = shrink * (self.moment + gap * self.mass) + moment
        else:
            logits.exp_()
        self.mass = torch.addcmul(logits.sum(1, keepdim=True), shrink, self.mass)
        self.max = new_max

    def _add_top(
        self, logits: Tensor, entries: slice, classes: Tensor | None, spare: Tensor
    ) -> None:
        top, column = logits.max(1, keepdim=True)
        self.argmax = torch.where(top > self.top, column + entries.start, self.argmax)
        top = torch.maximum(self.top, top)
        if self.wanted.smooth:
            gaps = spare.copy_(logits).sub_(top)
            added = (gaps if classes is None else gaps.mul_(classes)).sum(1, keepdim=True)
            earlier = self.smooth + self.weight * (self.top - top) if entries.start else 0
            self.smooth = added + earlier
            self.weight = self.weight + (logits.shape[1] if classes is None else classes.sum())
        self.top = top

    def smoothing(self, record: Record) -> Tensor:
        """The sum of class_weight * -log p."""
        top_nll = torch.where(self.top > self.max, record.nll, -record.max_logprob)
        return self.weight * top_nll - self.smooth

    def finish(self, target: Tensor) -> Record:
        """`target` is each token's own logit."""
        # An infinite logit has no softmax. Among the others it gives NaN by itself.
        target = target.masked_fill(target == math.inf, math.nan)
        log_mass = self.mass.log()
        odds = (self.max - target) + log_mass  # log(others / target)
        rest = (-odds.abs()).exp().log1p()
        unlikely = odds > 0
        nll = torch.where(unlikely, odds + rest, rest)
        max_logprob = torch.where(unlikely, -log_mass, self.max - target) - rest
        logsumexp = torch.where(unlikely, self.max + log_mass, target) + rest
        logprob, others = _floor(-nll), _floor(max_logprob.clone())
        entropy = -logprob.exp() * logprob - others.exp() * (self.moment + others * self.mass)
        return Record(nll, logsumexp, entropy, self.max, others)


class TokenGradients:
    """A block's gradients with respect to its products, the logits before scale and softcap.

    With x = z - max, that of an entry other than the target is
    slope * (exp(x) * (constant + linear * x) - smooth * class_weight).
    """

    def __init__(
        self,
        problem: Problem,
        labels: Tensor,
        record: Record,
        given: Coefficients,
        class_total: Tensor | float,
    ) -> None:
        self.labels, self.max = labels, record.max
        zeros = torch.zeros_like(record.nll)
        nll = zeros if given.nll is None else given.nll
        total = zeros if given.logsumexp is None else given.logsumexp
        if given.logsumexp_squared is not None:
            total = total + 2 * given.logsumexp_squared * record.logsumexp
        shared = total if given.smooth is None else total + given.smooth * class_total
        logprob = _floor(-record.nll)
        target = nll * logprob.expm1() + shared * logprob.exp()
        constant = nll + shared
        if given.smooth is not None:
            classes = problem.class_weight
            own = 1 if classes is None else classes.index_select(0, labels).to(zeros.dtype)[:, None]
            target = target - given.smooth * own
        if given.entropy is not None:
            target = target - given.entropy * logprob.exp() * (logprob + record.entropy)
            constant = constant - given.entropy * (record.max_logprob + record.entropy)
        scale = problem.logit_scale
        top = scale * record.max_logprob.exp()
        self.constant = top * constant
        self.linear = None if given.entropy is None else -top * given.entropy
        self.smooth = None if given.smooth is None else scale * given.smooth
        self.target = scale * target
        self.total = scale * total  # of all its products, without a softcap

    @functools.cached_property
    def table(self) -> Tensor:
        """For a kernel, with zeros for the terms that are absent."""
        terms = self.max, self.constant, self.linear, self.smooth, self.target
        return torch.stack([torch.zeros_like(self.max) if x is None else x for x in terms])

    def bound(self, largest_class_weight: Tensor | float) -> Tensor:
        """No gradient of the block is larger than this, unless it is NaN."""
        bound = self.constant.abs() + self.target.abs()
        if self.linear is not None:
            bound = bound + self.linear.abs()
        if self.smooth is not None:
            bound = bound + self.smooth.abs() * largest_class_weight
        return bound.masked_fill(bound != bound, 0).amax()

    def differentiate(
        self, logits: Tensor, targets: Targets, classes: Tensor | None, spare: Tensor
    ) -> Tensor:
        """Turns logits into their gradients, short of the softcap's slope."""
        # The target's exponential may overflow, but it is overwritten below.
        logits.sub_(self.max)
        factor = self.constant
        if self.linear is not None:
            factor = _floor(spare.copy_(logits)).mul_(self.linear).add_(self.constant)
        logits.exp_().mul_(factor)
        if self.smooth is not None and classes is not None:
            logits.addcmul_(self.smooth, classes, value=-1)
        elif self.smooth is not None:
            logits.sub_(self.smooth)
        targets.replace(logits, self.target)
        return logits
