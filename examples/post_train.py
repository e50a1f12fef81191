"""DPO, GRPO or distillation through TRL's own trainers, after one call of `suregrad.fuse`.

Run: python examples/post_train.py {dpo,grpo,distill}. It needs trl 1.20 or 1.21, and peft. The
prompts are generated from templates, and the aim is to make a small chat model answer briefly.
"""

import argparse
import itertools
import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import suregrad
from suregrad.integrations.transformers import DoctorCallback

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def sums() -> list[dict[str, Any]]:
    """Each question, with a short answer that is chosen and a long one that is rejected."""
    rows = []
    for a, b in itertools.product(range(2, 10), repeat=2):
        long = f"That is a good question. When we add {a} and {b}, the result is {a + b}."
        rows.append(
            {
                "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
                "chosen": [{"role": "assistant", "content": str(a + b)}],
                "rejected": [{"role": "assistant", "content": long}],
            }
        )
    return rows


def brevity(completions: list[list[dict[str, str]]], **others: Any) -> list[float]:
    """It counts characters, which differ even between completions that were all cut off."""
    return [-float(len(messages[0]["content"])) for messages in completions]


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def make_trainer(method: str, model: Any, teacher: str, **settings: Any) -> Any:
    """`settings` go to the trainer's config."""
    settings = {"per_device_train_batch_size": 4, "learning_rate": 5e-4, **settings}
    settings.update(logging_steps=1, save_strategy="no", report_to=[], gradient_checkpointing=False)
    settings.update(use_cpu=not torch.cuda.is_available(), bf16=False, disable_tqdm=True)
    given = {"model": model, "peft_config": peft.LoraConfig(r=8, task_type="CAUSAL_LM")}
    data = datasets.Dataset.from_list(sums())
    if method == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), train_dataset=data, **given)
    given["train_dataset"], settings["max_completion_length"] = data.select_columns("prompt"), 24
    if method == "grpo":
        config = trl.GRPOConfig(num_generations=4, **settings)
        return trl.GRPOTrainer(args=config, reward_funcs=brevity, **given)
    config = trl.DistillationConfig(**settings)
    return trl.DistillationTrainer(args=config, teacher_model=load(teacher), **given)


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["dpo", "grpo", "distill"])
    parser.add_argument("--model", default=STUDENT)
    parser.add_argument("--teacher", default=TEACHER, help="it must have the model's tokenizer")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--doctor", action="store_true", help="check the first step, and all others"
    )
    options = parser.parse_args(arguments)

    model = suregrad.fuse(load(options.model))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": folder, "max_steps": options.steps}
        trainer = make_trainer(options.method, model, options.teacher, **settings)
        if options.doctor:
            trainer.add_callback(DoctorCallback())
        trainer.train()
    return trainer.state.log_history  # type: ignore[no-any-return]


if __name__ == "__main__":
    main()
