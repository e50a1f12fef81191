"""suregrad beside plain PyTorch on one batch: the same numbers, in less time and memory."""

import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import suregrad
from finetune.batches import Batch
from finetune.losses import answer_loss, logits_of, manual_loss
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
    seconds: float | None
    peak_bytes: int | None


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _gradients(loss: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)


def agreement(model: Any, batch: Batch, stock: Any = None) -> Agreement:
    """A fused model's loss, beside the manual form on `stock`, by default an unfused copy."""
    if stock is None:
        stock = suregrad.unfuse(copy.deepcopy(model))
    results = []
    for function, each in ((answer_loss, model), (manual_loss, stock)):
        torch.manual_seed(0)  # so that both draw the same dropout
        loss = function(logits_of(each, batch), batch)
        flat = torch.cat([part.reshape(-1) for part in _gradients(loss, trainable(each))])
        results.append((loss.item(), flat.cpu().double()))  # some devices have no float64
    (loss, gradient), (manual, expected) = results
    norms = float(gradient.norm()), float(expected.norm())
    return Agreement(loss, manual, *norms, measure.relative_error(gradient, expected))


def costs(
    passes: Sequence[Callable[[], Any]], repeats: int = 3, device: torch.device = _CPU
) -> list[Cost]:
    """Of each pass, timed in turns."""
    peaks = [measure.peak_bytes(each, device)[1] for each in passes]
    rounds = [[measure.seconds(each, device) for each in passes] for _ in range(repeats)]
    times = map(statistics.median, zip(*rounds, strict=True))
    return [Cost(*pair) for pair in zip(times, peaks, strict=True)]


def loss_alone(model: Any, batch: Batch) -> Callable[[], Any]:
    head = model.get_output_embeddings()
    hidden = torch.randn(*batch.labels.shape, head.in_features)
    hidden = hidden.to(batch.labels.device).requires_grad_()
    tensors = [hidden, *trainable(head)]
    return lambda: _gradients(answer_loss(head(hidden), batch), tensors)
