"""TRL's real trainers on a tiny model, with data that is made up."""

import contextlib
import importlib
import random

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from setups import VOCAB, causal_lm
from suregrad._core.patching import patched

IS_OLD = trl.__version__.startswith("0.")  # it has no chunked functions of its own
_SETTINGS = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "logging_steps": 1}
_SETTINGS.update(learning_rate=0.3, bf16=False, use_cpu=True, report_to=[], disable_tqdm=True)
_SETTINGS.update(save_strategy="no", gradient_checkpointing=False)
_TILE_FUNCTIONS = ("logprob", "_forward_tile"), ("divergence", "_stats_tile")
_SAMPLING = {"max_completion_length": 6, "temperature": 0.8}


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=names, **special
    )


def save_model(folder, kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    model = causal_lm(kind, initializer_range=0.2, pad_token_id=0, eos_token_id=2, **options)
    model.save_pretrained(folder)
    return str(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).float()


def _data(*columns):
    generator = random.Random(0)

    def text():
        return "".join(f" w{generator.randrange(3, VOCAB)}" for _ in range(generator.randint(2, 7)))

    rows = [{x: n % 2 == 0 if x == "label" else text() for x in columns} for n in range(16)]
    return datasets.Dataset.from_list(rows)


def length_reward(completions, **ignored):
    return [float(len(each)) for each in completions]


def trainer(name, model, folder, *, lora=False, given=None, **options):
    """`given` holds arguments of the trainer, and `options` those of its config."""
    given, options = dict(given or {}), {**_SETTINGS, **options}
    columns = {
        "SFT": ["text"] if IS_OLD else ["prompt", "completion"],
        "DPO": ["prompt", "chosen", "rejected"],
        "KTO": ["prompt", "completion", "label"],
    }
    if name in ("GRPO", "RLOO"):
        given.setdefault("reward_funcs", length_reward)
        options = {"num_generations": 2, **options}
    if name not in columns:
        options = {**_SAMPLING, **options}
    if lora:
        torch.manual_seed(0)
        given["peft_config"] = peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(str(folder), **options),
        train_dataset=_data(*columns.get(name, ["prompt"])),
        processing_class=tokenizer(),
        **given,
    )


def train(made):
    """How each trained parameter moved, and all that was logged but the speeds."""
    before = {name: x.detach().clone() for name, x in made.model.named_parameters()}
    made.train()
    moves = [x.detach() - before[n] for n, x in made.model.named_parameters() if x.requires_grad]
    timed = "time", "second"
    logs = [
        {k: v for k, v in x.items() if not any(t in k for t in timed)}
        for x in made.state.log_history
    ]
    return moves, logs


@contextlib.contextmanager
def tiles_of_trl():
    """Lists the tiles of logits that TRL's own chunked functions compute."""
    tiles = []

    def counting(original):
        return lambda tile, *args, **kwargs: (
            tiles.append(tile.shape) or original(tile, *args, **kwargs)
        )

    with contextlib.ExitStack() as stack:
        for name, function in () if IS_OLD else _TILE_FUNCTIONS:
            module = importlib.import_module(f"trl.kernels.chunked_{name}")
            stack.enter_context(patched(module, function, counting(getattr(module, function))))
        yield tiles
