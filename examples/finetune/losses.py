"""The weighted answer loss in plain PyTorch, two ways. Neither knows whether the model is fused."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from finetune.batches import IGNORED, Batch


def logits_of(model: Any, batch: Batch) -> Tensor:
    return model(
        input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False
    ).logits


def _weighted_mean(losses: Tensor, batch: Batch) -> Tensor:
    weights = (batch.weights * (batch.labels != IGNORED))[:, 1:].reshape(-1)
    return (losses.reshape(-1) * weights).sum() / weights.sum()


def answer_loss(logits: Tensor, batch: Batch) -> Tensor:
    flat = logits[:, :-1].contiguous().view(-1, logits.shape[-1])
    return _weighted_mean(
        F.cross_entropy(flat, batch.labels[:, 1:].reshape(-1), reduction="none"), batch
    )


def manual_loss(logits: Tensor, batch: Batch) -> Tensor:
    labels = batch.labels[:, 1:, None].clamp(min=0)
    return _weighted_mean(-logits[:, :-1].log_softmax(-1).gather(-1, labels), batch)
