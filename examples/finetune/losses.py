"""The weighted answer loss three ways: with suregrad, as stock PyTorch has it, and by hand."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import suregrad
from finetune.batches import IGNORED, Batch
from finetune.models import ModelError


def logits_of(model: Any, batch: Batch) -> Tensor:
    return model(
        input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False
    ).logits


def _weighted_mean(losses: Tensor, batch: Batch) -> Tensor:
    weights = (batch.weights * (batch.labels != IGNORED))[:, 1:].reshape(-1)
    return (losses.reshape(-1) * weights).sum() / weights.sum()


def stock_loss(logits: Tensor, batch: Batch) -> Tensor:
    flat = logits[:, :-1].contiguous().view(-1, logits.shape[-1])
    return _weighted_mean(
        F.cross_entropy(flat, batch.labels[:, 1:].reshape(-1), reduction="none"), batch
    )


def manual_loss(logits: Tensor, batch: Batch) -> Tensor:
    labels = batch.labels[:, 1:, None].clamp(min=0)
    return _weighted_mean(-logits[:, :-1].log_softmax(-1).gather(-1, labels), batch)


class FusedLoss:
    """The same loss from the model's last hidden states, without its logits."""

    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        if type(self.head) is not torch.nn.Linear:
            raise ModelError("The model's head is not a plain linear layer.")
        self.options = self._find_logit_options(batch)

    def hidden_and_last_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Runs the model, but lets only the last position through its head."""
        seen = []

        def intercept(head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, -1:]

        with self.head.register_forward_pre_hook(intercept):
            logits = logits_of(self.model, batch)
        if len(seen) != 1:
            raise ModelError("The model does not call its head exactly once.")
        return seen[0], logits

    @torch.no_grad()
    def _find_logit_options(self, batch: Batch) -> dict[str, Any]:
        """Configs disagree on what their scales mean, so a reading must reproduce the logits."""
        hidden, logits = self.hidden_and_last_logits(batch)
        config = self.model.config.get_text_config()
        softcap = getattr(config, "final_logit_softcapping", None)
        given = [getattr(config, name, None) for name in ("logit_scale", "logits_scaling")]
        for scale in (1.0, *(value**sign for value in given if value for sign in (1, -1))):
            ours = scale * self.head(hidden[:, -1:])
            ours = softcap * torch.tanh(ours / softcap) if softcap else ours
            if ours.shape == logits.shape and (ours - logits).norm() <= 1e-5 * logits.norm():
                return {"logit_scale": scale, "softcap": softcap}
        raise ModelError("The model changes its logits by more than a scale and a softcap.")

    def from_hidden(self, hidden: Tensor, batch: Batch) -> Tensor:
        return suregrad.linear_cross_entropy(
            hidden,
            self.head.weight,
            batch.labels,
            linear_bias=self.head.bias,
            token_weight=batch.weights,
            shift=1,
            **self.options,
        )

    def __call__(self, batch: Batch) -> Tensor:
        return self.from_hidden(self.hidden_and_last_logits(batch)[0], batch)
