"""`token_stats` of logits that exist already, or that come a chunk at a time."""

from typing import Any

import torch
from torch import Tensor

from suregrad.backends.audit import audited
from suregrad.losses import checks
from suregrad.losses.labels import LabelScan


class Tokens:
    """The checked labels and options of one call."""

    @audited
    def __init__(self, like: Tensor, target: Tensor, options: dict[str, Any]) -> None:
        """`like` has the logits' shape, dtype and device. `options` are those of `token_stats`."""
        checks.check_target_of(like, target)
        self._token_scale, self._scale = checks.scales(options["logit_scale"], like)
        self._softcap = checks.softcap(options["softcap"])
        ignored, shift = checks.ignore_index(options["ignore_index"]), options["shift"]
        scan = LabelScan(target, like.shape[-1], ignored, checks.shift(shift, target))
        scan.check_scale("logit_scale", self._token_scale)
        self._tokens, _ = scan.read()

    def stats(self, logits: Tensor, tokens: slice) -> tuple[Tensor, ...]:
        """`logits` is [tokens, vocab]. The four results are [tokens]."""
        labels, factor = self._tokens.labels[tokens], self._tokens.factor[tokens]
        scale = self._scale if self._token_scale is None else self._token_scale[tokens, None]
        return _stats(logits, labels, factor, scale, self._softcap)


@audited
def _stats(
    logits: Tensor, labels: Tensor, factor: Tensor, scale: Tensor | float, softcap: float
) -> tuple[Tensor, ...]:
    ignored = (labels < 0)[:, None]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(ignored, 0)
    logits = logits * (scale.masked_fill(ignored, 1) if isinstance(scale, Tensor) else scale)
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    logprobs = logits.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs == -torch.inf, 0)).sum(-1)
    logprob = logprobs.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    floats = (x * factor.to(x.dtype) for x in (logprob, entropy, logits.logsumexp(-1)))
    return *floats, logits.argmax(-1).masked_fill(labels < 0, -1)
