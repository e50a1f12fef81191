"""Training steps that keep their loss, time and memory, so that two models can be compared."""

import statistics
from typing import Any

import torch

from finetune.batches import Batch
from finetune.compare import Cost, trainable
from finetune.losses import answer_loss, logits_of
from suregrad.bench import measure


class Training:
    """A model under AdamW."""

    def __init__(self, model: Any, learning_rate: float) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(trainable(model), lr=learning_rate)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._peak_bytes: int | None = None

    def _update(self, batch: Batch) -> None:
        loss = answer_loss(logits_of(self.model, batch), batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def step(self, batch: Batch) -> str:
        """Takes a step, and returns a line about it."""
        torch.manual_seed(len(self.losses))  # so that two models draw the same dropout
        device = batch.input_ids.device

        def timed() -> None:
            self.seconds.append(measure.seconds(lambda: self._update(batch), device))

        if self.losses:
            timed()
        else:
            _, self._peak_bytes = measure.peak_bytes(timed, device)
        return f"{self.seconds[-1]:5.2f} s  loss {self.losses[-1]:7.4f}"

    def cost(self, steps: int) -> Cost:
        """The first step's memory. That step warms up, so the time is of the others to `steps`."""
        warm = self.seconds[1:steps]
        return Cost(statistics.median(warm) if warm else None, self._peak_bytes)
