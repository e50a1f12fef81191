"""Turns records into padded batches in which only the answers count."""

from typing import NamedTuple

import torch
from torch import Tensor

from finetune.models import Tokenizer
from finetune.records import Record

IGNORED = -100
# The start of an answer decides its format, so its first tokens weigh more.
FIRST_WEIGHTS = (15.0, 5.0, 5.0)


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    cut: bool


class Batch(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor
    weights: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device) for part in self))


def tokenize(record: Record, tokenizer: Tokenizer, max_length: int) -> Example:
    """A record that is too long loses the start of its prompt, and then the end of its answer."""
    prompt = tokenizer.encode_prompt(record.prompt + "\n")
    answer = [*tokenizer.encode_answer(record.answer), tokenizer.end]
    kept = max(max_length - len(answer), min(len(prompt), max_length // 2))
    cut = len(prompt) + len(answer) > max_length
    return Example(prompt[-kept:], answer[: max_length - kept], cut)


def collate(examples: list[Example]) -> Batch:
    shape = len(examples), max(len(prompt) + len(answer) for prompt, answer, _ in examples)
    zeros = torch.zeros(shape, dtype=torch.int64)
    batch = Batch(zeros, zeros.clone(), torch.full(shape, IGNORED), torch.ones(shape))
    for row, (prompt, answer, _) in enumerate(examples):
        start, end = len(prompt), len(prompt) + len(answer)
        first = FIRST_WEIGHTS[: len(answer)]
        batch.input_ids[row, :end] = torch.tensor(prompt + answer)
        batch.attention_mask[row, :end] = 1
        batch.labels[row, start:end] = torch.tensor(answer)
        batch.weights[row, start : start + len(first)] = torch.tensor(first)
    return batch
