"""suregrad beside plain PyTorch on one batch: the same numbers, in less time and memory."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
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
    seconds: float
    peak_bytes: int | None


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _gradients(loss: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)


@contextlib.contextmanager
def unfused(model: Any) -> Iterator[None]:
    layers = bool(suregrad.fusion_report(model).layers)
    suregrad.unfuse(model)
    try:
        yield
    finally:
        suregrad.fuse(model, layers=layers)


def agreement(model: Any, batch: Batch) -> Agreement:
    """A fused model's loss, beside the manual form on the stock model."""
    results = []
    for function, state in ((answer_loss, contextlib.nullcontext), (manual_loss, unfused)):
        with state(model):
            loss = function(logits_of(model, batch), batch)
        gradients = _gradients(loss, trainable(model))
        results.append((loss.item(), torch.cat([part.reshape(-1) for part in gradients]).double()))
    (loss, gradient), (manual, expected) = results
    norms = float(gradient.norm()), float(expected.norm())
    return Agreement(loss, manual, *norms, measure.relative_error(gradient, expected))


def costs(passes: Sequence[Callable[[], Any]], repeats: int = 3) -> list[Cost]:
    """Of each pass, timed in turns."""
    peaks = [measure.peak_bytes(each, _CPU)[1] for each in passes]
    rounds = [[measure.seconds(each, _CPU) for each in passes] for _ in range(repeats)]
    times = map(statistics.median, zip(*rounds, strict=True))
    return [Cost(*pair) for pair in zip(times, peaks, strict=True)]


def whole_step(model: Any, batch: Batch) -> Callable[[], Any]:
    tensors = trainable(model)
    return lambda: _gradients(answer_loss(logits_of(model, batch), batch), tensors)


def loss_alone(model: Any, batch: Batch) -> Callable[[], Any]:
    head = model.get_output_embeddings()
    hidden = torch.randn(*batch.labels.shape, head.in_features, requires_grad=True)
    tensors = [hidden, *trainable(head)]
    return lambda: _gradients(answer_loss(head(hidden), batch), tensors)
