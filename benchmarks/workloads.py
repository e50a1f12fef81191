"""The fine-tuning job that the whole-step benchmarks share."""

from typing import Any

import peft
import torch

from finetune.batches import Batch, Example, collate


def lora(model: Any) -> Any:
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets))


def answer_batch(vocab: int) -> Batch:
    """4 records of 384 tokens, of which the last quarter is the answer."""
    rows = torch.randint(3, vocab, (4, 384), generator=torch.Generator().manual_seed(0)).tolist()
    return collate([Example(row[:288], row[288:], cut=False) for row in rows])
