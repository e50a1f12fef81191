"""Loads a pretrained model with LoRA adapters, or makes a small one if there is no network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import peft
import torch
import transformers

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


class ModelError(Exception):
    """The model cannot be used. The message says why."""


class Tokenizer(NamedTuple):
    encode_prompt: Callable[[str], list[int]]
    encode_answer: Callable[[str], list[int]]
    end: int


class Loaded(NamedTuple):
    description: str
    model: Any
    tokenizer: Tokenizer


def _hub_problem(name: str) -> str | None:
    """One quick request, because loading would retry for minutes without a network."""
    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=15)
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is None and not isinstance(error, ValueError):
            return "there is no network connection to the Hugging Face hub"
        return "it is no folder, and the Hugging Face hub does not serve it"
    return None


def _with_lora(model: Any) -> Any:
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    targets = list(_ATTENTION) if names.issuperset(_ATTENTION) else "all-linear"
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


def _pretrained(name: str) -> Loaded:
    problem = None if Path(name).is_dir() else _hub_problem(name)
    local = {"local_files_only": problem is not None}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **local).float()
    except (OSError, ValueError) as error:
        reason = problem or str(error).strip().splitlines()[0]
        raise ModelError(f"{name} cannot be loaded: {reason.rstrip('.')}.") from None
    if tokenizer.eos_token_id is None:
        raise ModelError(f"{name} has no end-of-text token to close an answer with.")

    def encode_answer(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    pieces = Tokenizer(tokenizer.encode, encode_answer, tokenizer.eos_token_id)
    return Loaded(f"{name}, with LoRA of rank 8", _with_lora(model), pieces)


def random_model() -> Loaded:
    """It reads bytes, but has a vocabulary of the usual size, so the loss costs what it would."""
    config = transformers.LlamaConfig(
        vocab_size=32_000,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    torch.manual_seed(0)

    def encode(text: str) -> list[int]:
        return list(text.encode())

    description = "a small randomly initialised Llama, trained in full"
    return Loaded(
        description, transformers.LlamaForCausalLM(config), Tokenizer(encode, encode, 256)
    )


def load(name: str | None, say: Callable[[str], None]) -> Loaded:
    """A model that the user named is never replaced by another."""
    transformers.logging.set_verbosity_error()
    if name is not None:
        return _pretrained(name)
    for default in DEFAULT_MODELS:
        try:
            return _pretrained(default)
        except ModelError as error:
            say(str(error))
    return random_model()
