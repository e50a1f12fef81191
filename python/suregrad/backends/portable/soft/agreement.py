"""Tells from a sample of the logits whether float32 can resolve a student's gap to its teacher.

A float32 logit is off by a few units in its last place, and that error over the gap is the relative
error of a divergence's gradient.
"""

import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.backends.portable.rows import rows_at
from suregrad.backends.portable.softmax import Activation

_TOKENS, _ENTRIES = 256, 64
# A smaller gap would cost float32 gradients their bound of 2e-5. It is a share of the largest
# logit, plus a share of their mean, because a common offset is in every partial sum of a product.
_SHARE_OF_LARGEST, _SHARE_OF_MEAN = 1 / 48, 1 / 48


def _sample(head: Head, tokens: Tensor) -> Tensor:
    """[tokens, entries]"""
    assert head.linear_weight is not None
    entries = slice(None, None, -(-head.vocab // _ENTRIES))

    def read(values: Tensor) -> Tensor:
        return values.to(head.round_to or values.dtype).float()

    z = read(rows_at(head.input, tokens)) @ read(head.linear_weight[entries]).t()
    if head.linear_bias is not None:
        z += read(head.linear_bias[entries])
    if head.token_scale is not None:
        z *= head.token_scale[tokens, None]
    return Activation(head.logit_scale, head.softcap).apply(z)


def nearly_agree(student: Head, teacher: Head, labels: Tensor) -> Tensor:
    """A 0-d flag. It is false for logits that are the same to the bit, whose errors cancel."""
    chosen, tokens = labels.topk(min(len(labels), _TOKENS))  # live ones first
    s, t = _sample(student, tokens), _sample(teacher, tokens)
    # Entries that a bias has masked say nothing, and neither do ignored tokens.
    counts = (chosen >= 0)[:, None] & (torch.minimum(s, t) > -1e4)
    gap = (t - s).masked_fill_(~counts, 0)
    differs = (gap != 0).any()
    gap -= gap.sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp(min=1)
    spread = (gap.masked_fill_(~counts, 0).square().sum() / counts.sum()).sqrt()
    size = torch.maximum(s.abs(), t.abs()).masked_fill_(~counts, 0)
    offset = (s + t).masked_fill_(~counts, 0).sum(1).abs().sum() / (2 * counts.sum())
    least = size.amax() * _SHARE_OF_LARGEST + offset * _SHARE_OF_MEAN
    if (student.round_to or student.input.dtype).itemsize == 2:
        least /= 32  # its gradients have a wider bound, and only the loss is at stake
    return differs & (spread < least)
