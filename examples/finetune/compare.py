"""suregrad beside plain PyTorch on one batch: the same numbers, in less time and memory."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.batches import Batch
from finetune.losses import FusedLoss, logits_of, manual_loss, stock_loss
from suregrad.bench import measure

_CPU = torch.device("cpu")


class Agreement(NamedTuple):
    loss: float
    manual_loss: float
    gradient_norm: float
    manual_gradient_norm: float
    gradient_error: float

    @property
    def holds(self) -> bool:
        """Both sides are float32, and the gradient has passed through the whole model."""
        close = abs(self.loss - self.manual_loss) <= 1e-4 * abs(self.manual_loss)
        return close and self.gradient_error <= 1e-3


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int | None


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _gradients(loss: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)


def agreement(fused: FusedLoss, batch: Batch) -> Agreement:
    results = []
    for function in (fused, lambda batch: manual_loss(logits_of(fused.model, batch), batch)):
        loss = function(batch)
        gradients = _gradients(loss, trainable(fused.model))
        results.append((loss.item(), torch.cat([part.reshape(-1) for part in gradients]).double()))
    (loss, gradient), (manual, expected) = results
    norms = float(gradient.norm()), float(expected.norm())
    return Agreement(loss, manual, *norms, measure.relative_error(gradient, expected))


def _costs(passes: list[Callable[[], Any]], repeats: int) -> list[Cost]:
    peaks = [measure.peak_bytes(each, _CPU)[1] for each in passes]
    rounds = [[measure.seconds(each, _CPU) for each in passes] for _ in range(repeats)]
    times = map(statistics.median, zip(*rounds, strict=True))
    return [Cost(*pair) for pair in zip(times, peaks, strict=True)]


def loss_costs(fused: FusedLoss, batch: Batch) -> list[Cost]:
    """Of the head and the loss, forward and backward: ours, then stock."""
    with torch.no_grad():
        hidden = fused.hidden_and_last_logits(batch)[0].requires_grad_()
    tensors = [hidden, *trainable(fused.head)]
    return _costs(
        [
            lambda: _gradients(fused.from_hidden(hidden, batch), tensors),
            lambda: _gradients(stock_loss(fused.head(hidden), batch), tensors),
        ],
        repeats=3,
    )


def step_costs(fused: FusedLoss, batch: Batch) -> list[Cost]:
    """Of the whole model's forward and backward: ours, then stock."""
    tensors = trainable(fused.model)
    return _costs(
        [
            lambda: _gradients(fused(batch), tensors),
            lambda: _gradients(stock_loss(logits_of(fused.model, batch), batch), tensors),
        ],
        repeats=3,
    )
