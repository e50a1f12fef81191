"""The gradient of a token's products (its logits before scale and softcap), from its coefficients.

A tile of that gradient is an operand of the matrix products. In 16 bits, or where exponentials
stand in for it, the tile holds the gradient divided by a factor for each token.

Tensors with a value for each token are columns, [tokens, 1].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from suregrad.backends.interface import Coefficients, Problem
from suregrad.backends.portable.softmax import SavedStats, floor_

# The most that the label's place in a tile of exponentials holds. Their sum stays far below it.
_LARGEST_LABEL_VALUE = 2.0**64


class TileTerms(NamedTuple):
    """A tile holds `label_value` in the label's place, and elsewhere, with x = z - offset,

    softcap_slope * (exp(x) * (constant + linear * x) - smooth * class_weight).
    """

    offset: Tensor
    constant: Tensor
    linear: Tensor | None
    smooth: Tensor | None
    label_value: Tensor

    def divided(self, factor: Tensor, label_value: Tensor) -> "TileTerms":
        linear, smooth = (x if x is None else x / factor for x in (self.linear, self.smooth))
        return TileTerms(self.offset, self.constant / factor, linear, smooth, label_value)


class TokenGradients(NamedTuple):
    terms: TileTerms
    label: Tensor  # the gradient of the label's product
    total: Tensor  # the sum of the gradients of all products, if there is no softcap
    # What a tile is multiplied by, for the input's gradient and for the head's. None stands for 1.
    input_factor: Tensor | None = None
    head_factor: Tensor | None = None


class _Weights(NamedTuple):
    """The gradients of a token's products, before smoothing and the softcap's slope."""

    softmax: Tensor  # for an entry other than the label: this, times the entry's probability
    label: Tensor  # for the label
    total: Tensor  # their sum over all entries


def _weights(
    problem: Problem,
    labels: Tensor,
    scale: Tensor | float,
    saved: SavedStats,
    given: Coefficients,
    class_total: Tensor | float,
) -> _Weights:
    zeros = torch.zeros_like(saved.nll)
    nll = zeros if given.nll is None else given.nll
    total = zeros if given.logsumexp is None else given.logsumexp
    if given.logsumexp_squared is not None:
        total = total + 2 * given.logsumexp_squared * saved.logsumexp
    shared = total if given.smooth is None else total + given.smooth * class_total
    logprob = floor_(-saved.nll)
    label = nll * logprob.expm1() + shared * logprob.exp()
    softmax = nll + shared
    if given.smooth is not None:
        classes = problem.head.class_weight
        own = 1 if classes is None else classes.index_select(0, labels).to(zeros.dtype)[:, None]
        label = label - given.smooth * own
    if given.entropy is not None:
        label = label - given.entropy * logprob.exp() * (logprob + saved.entropy)
        softmax = softmax - given.entropy * (saved.max_logprob + saved.entropy)
    return _Weights(scale * softmax, scale * label * saved.label_slope, scale * total)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).to(values.dtype)


def _ratio(top: Tensor, bottom: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(bottom != 0, top / bottom, otherwise)


def from_logits(
    problem: Problem,
    labels: Tensor,
    scale: Tensor | float,
    saved: SavedStats,
    given: Coefficients,
    class_total: Tensor | float,
) -> TokenGradients:
    """For tiles that are made from the logits. It takes any coefficients."""
    weights = _weights(problem, labels, scale, saved, given, class_total)
    top = saved.max_logprob.exp()
    terms = TileTerms(
        offset=saved.max,
        constant=top * weights.softmax,
        linear=None if given.entropy is None else -scale * top * given.entropy,
        smooth=None if given.smooth is None else scale * given.smooth,
        label_value=weights.label,
    )
    dtype = problem.operand_dtype
    if problem.head.linear_weight is None or dtype.itemsize > 2:
        return TokenGradients(terms, weights.label, weights.total)
    if dtype == torch.float16:
        # One factor brings the whole block to the top of float16's range, so small values survive.
        factor = _bound(terms, problem.head.class_weight).clamp(min=1e-30) / 2.0**15
        label_value = _rounded(weights.label / factor, dtype)
    else:
        # The label's term is most of a row, so the factor makes up for the rounding of it.
        label_value = _rounded(weights.label, dtype)
        factor = _ratio(weights.label, label_value, 1.0)
    terms = terms.divided(factor, label_value)
    return TokenGradients(terms, weights.label, weights.total, factor, factor)


def _bound(terms: TileTerms, class_weight: Tensor | None) -> Tensor:
    """No value of the block's tiles is larger than this, unless it is NaN."""
    bound = terms.constant.abs() + terms.label_value.abs()
    if terms.linear is not None:
        bound = bound + terms.linear.abs()
    if terms.smooth is not None:
        largest = 1.0 if class_weight is None else class_weight.abs().amax().to(bound.dtype)
        bound = bound + terms.smooth.abs() * largest
    return bound.masked_fill(bound != bound, 0).amax()


def from_exponentials(
    problem: Problem,
    labels: Tensor,
    scale: Tensor | float,
    saved: SavedStats,
    given: Coefficients,
    *,
    for_head: bool,
) -> TokenGradients:
    """For tiles of exp(z - reference) * softcap_slope. It takes no smoothing and no entropy.

    With `for_head` the label's place gets a value, so that one product gives the head's gradient.
    """
    weights = _weights(problem, labels, scale, saved, given, 0.0)
    # Rounding changed the sum of a row's exponentials, and the factor changes it back. That takes
    # away the whole error of a row that has one large exponential.
    repair = _ratio(saved.exact, saved.rounded, 1.0)
    factor = weights.softmax * saved.reference_logprob.exp() * repair
    terms = TileTerms(saved.reference, 1 / repair, None, None, torch.zeros_like(factor))
    if not for_head:
        return TokenGradients(terms, weights.label, weights.total, factor)

    least = weights.label.abs() / _LARGEST_LABEL_VALUE
    factor = torch.where(factor.abs() < least, least, factor)
    label_value = _rounded(_ratio(weights.label, factor, 0.0), problem.operand_dtype)
    # Where the label's term is a large part of the row, the factor makes up for the rounding of it.
    large = 2 * label_value.abs() > saved.rounded
    head_factor = torch.where(large, weights.label / label_value, factor)
    terms = terms._replace(label_value=label_value)
    return TokenGradients(terms, weights.label, weights.total, factor, head_factor)
