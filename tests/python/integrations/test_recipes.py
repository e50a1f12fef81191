"""The code of docs/recipes.md on two ranks, under each engine, with and without its `fuse`."""

import contextlib
import functools
import json
import os
import re
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.distributed import fsdp

import suregrad
from engine_setups import as_launched, import_deepspeed, needs, weights_of, zero_config
from fusing import assert_same_gradients, kernel_calls
from ranks import named, on_ranks
from suregrad._core.patching import patched

pytestmark = [needs("deepspeed"), needs("lightning")]

SGD = functools.partial(torch.optim.SGD, lr=0.3)
TOKENS = torch.randint(3, 97, (24, 9), generator=torch.Generator().manual_seed(0))
DATASET = [{"input_ids": x, "labels": x.masked_fill(x % 4 == 0, -100)} for x in TOKENS]
SETTINGS = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SETTINGS.update(optim="sgd", learning_rate=0.3, bf16=False, report_to=[], save_strategy="no")
SETTINGS.update(disable_tqdm=True, dataloader_pin_memory=False)


def block_with(text):
    page = (Path(__file__).parents[3] / "docs/recipes.md").read_text("utf-8")
    (code,) = (x for x in re.findall(r"```\w+\n(.*?)```", page, re.DOTALL) if text in x)
    return code


def recipe(library):
    exec(block_with(f"def train_with_{library}("), names := {"__name__": __name__})
    return names[f"train_with_{library}"]


def loader():
    return torch.utils.data.DataLoader(DATASET, 2)


@contextlib.contextmanager
def accelerate_on_cpus(engine):
    """Accelerate keeps its state in the process, and takes FSDP only if it has found GPUs."""
    from accelerate import DistributedType, state
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    kind = DistributedType.MULTI_GPU if "fsdp" in engine else DistributedType.MULTI_CPU
    environment = dict(os.environ)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    try:
        with patched(state.PartialState, "_prepare_backend", lambda *_: ("gloo", kind)):
            yield
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)


def weights_under(engine, model):
    """It fails if the library has quietly chosen another engine."""
    if "zero" in engine:
        assert model.zero_optimization_stage() == int(engine[-1])
    else:
        kinds = {"fsdp1": fsdp.FullyShardedDataParallel, "fsdp2": fsdp.FSDPModule}
        assert isinstance(model, kinds.get(engine, torch.nn.parallel.DistributedDataParallel))
    return weights_of(model)


def trainer_settings(engine, folder):
    settings = {**SETTINGS, "output_dir": folder}
    if "zero" in engine:
        automatic = ("gradient_accumulation_steps", "train_micro_batch_size_per_gpu")
        config = zero_config(int(engine[-1]), **dict.fromkeys(automatic, "auto"))
        return {**settings, "deepspeed": {**config, "gradient_clipping": "auto"}}
    if "fsdp" in engine:
        config = {"version": int(engine[-1]), "sync_module_states": False}
        return {**settings, "fsdp": True, "fsdp_config": config}
    return {**settings, "use_cpu": True}


def with_trainer(folder, engine):
    with accelerate_on_cpus(engine):
        trainer = recipe("trainer")(folder, DATASET, **trainer_settings(engine, folder))
        weights = weights_under(engine, trainer.model_wrapped)
        trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
        trainer.compute_metrics = lambda found: {"mean": found.predictions.mean()}
        metrics = trainer.evaluate()
        return weights, [metrics["eval_loss"], metrics["eval_mean"]]


def with_trl(folder, engine, lora=False):
    import datasets
    import peft

    dataset = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
    adapters = peft.LoraConfig(r=4, task_type="CAUSAL_LM") if lora else None
    with accelerate_on_cpus(engine):
        trainer = recipe("trl")(folder, dataset, adapters, **trainer_settings(engine, folder))
        loss = trainer.state.log_history[-1]["train_loss"]
        return weights_under(engine, trainer.model_wrapped), [loss]


def with_other_trl(folder, engine, name):
    import post_training

    with accelerate_on_cpus(engine):
        settings = {**trainer_settings(engine, folder), "use_cpu": False}
        del settings["output_dir"]
        model = suregrad.fuse(post_training.load(folder))
        given = {"teacher_model" if name == "Distillation" else "ref_model": teacher()}
        trainer = post_training.trainer(name, model, folder, given=given, **settings)
        trainer.train()
        return weights_under(engine, trainer.model_wrapped), []


def teacher():
    import setups

    return setups.causal_lm(initializer_range=0.2)


def with_accelerate(folder, engine, precision="no"):
    import accelerate

    with accelerate_on_cpus(engine):
        settings = {"mixed_precision": precision, "gradient_accumulation_steps": 2}
        if "zero" in engine:
            config = zero_config(int(engine[-1]), gradient_accumulation_steps=2)
            settings["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=config)
        elif "fsdp" in engine:
            settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=int(engine[-1]),
                auto_wrap_policy="transformer_based_wrap",
                use_orig_params=engine == "fsdp1" or None,
            )
        return weights_under(engine, recipe("accelerate")(folder, loader(), SGD, **settings)), []


def with_lightning(folder, engine):
    import lightning
    from lightning.pytorch import strategies
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    class FSDPOnCpus(strategies.FSDPStrategy):
        def _setup_model(self, model):
            on_cpu = functools.partialmethod(initialize, device=torch.device("cpu"))
            with patched(fsdp.FullyShardedDataParallel, "__init__", on_cpu):
                return super()._setup_model(model)

    def initialize(wrapper, *args, device, original=fsdp.FullyShardedDataParallel.__init__, **rest):
        original(wrapper, *args, **{**rest, "device_id": device})

    class DeepSpeedOnCpus(strategies.DeepSpeedStrategy):
        setup_environment = strategies.DDPStrategy.setup_environment
        root_device = torch.device("cpu", 0)

        def setup_distributed(self):
            self.set_world_ranks()

    class Weights(lightning.Callback):
        def on_train_end(self, trainer, module):
            self.found = weights_under(engine, trainer.strategy.model)

    launched = {"cluster_environment": TorchElasticEnvironment()}
    if "zero" in engine:
        strategy = DeepSpeedOnCpus(config=zero_config(int(engine[-1])), **launched)
    elif "fsdp" in engine:
        strategy = FSDPOnCpus(auto_wrap_policy={LlamaDecoderLayer}, **launched)
    else:
        strategy = strategies.DDPStrategy(**launched)
    settings = {"accelerator": "cpu", "devices": 2, "max_steps": 3, "default_root_dir": folder}
    settings.update(barebones=True, callbacks=[weights := Weights()])
    recipe("lightning")(folder, loader(), SGD, strategy=strategy, **settings)
    return weights.found, []


def check_recipe(folder, start, train, engine, *options):
    runs, fuse = [], functools.partial(suregrad.fuse, strict=True)
    for fused in (False, True):
        torch.manual_seed(0)
        with patched(suregrad, "fuse", fuse if fused else lambda x: x), kernel_calls() as calls:
            weights, metrics = train(folder, engine, *options)
        assert bool(calls) == fused
        moves = []
        for name, weight in weights.items():
            plain = name.replace(".base_layer", "")
            moves.append(weight - next((x for k, x in start.items() if plain.endswith(k)), 0))
        runs.append((moves, metrics))
    (expected, expected_metrics), (moves, metrics) = runs
    assert any(each.any() for each in expected)
    assert_same_gradients(moves, expected, 0.05 if "bf16" in options else 1e-4)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4)


def check_recipes(folder, cases):
    import post_training

    as_launched()
    os.environ["MASTER_PORT"] = "0"  # nothing connects to it, as the process group exists
    import_deepspeed()
    warnings.simplefilter("error", suregrad.NotFusedWarning)
    paths = [f"{folder}/untied", f"{folder}/tied"]
    for tied, path in enumerate(paths if dist.get_rank() == 0 else ()):
        post_training.save_model(path, tie_word_embeddings=bool(tied))
        post_training.tokenizer().save_pretrained(path)
    dist.barrier()
    starts = [post_training.load(path).state_dict() for path in paths]
    for tied, *case in cases:
        with named(tied, *case):
            check_recipe(paths[tied], starts[tied], *case)


ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
CASES = {
    "trainer": [(with_trainer, x) for x in ENGINES],
    "trl": [
        *((with_trl, x) for x in ("ddp", "fsdp2", "zero3")),
        (with_trl, "zero3", True),
        *((with_other_trl, "zero3", x) for x in ("DPO", "Distillation")),
    ],
    "accelerate": [
        *((with_accelerate, x) for x in ENGINES),
        *((with_accelerate, x, "bf16") for x in ("fsdp1", "fsdp2", "zero3")),
    ],
    "lightning": [(with_lightning, x) for x in ("ddp", "fsdp1", "zero2", "zero3")],
}


@pytest.mark.sweep
def test_each_recipe(tmp_path):
    cases = [(True, with_trainer, "zero3"), (False, with_trl, "zero3")]
    cases += [(True, with_accelerate, "fsdp1"), (False, with_accelerate, "zero2")]
    on_ranks(2, check_recipes, tmp_path, [*cases, (True, with_lightning, "ddp")], seconds=300)


@pytest.mark.sweep
@pytest.mark.parametrize("library", CASES)
def test_under_every_engine(library, tmp_path):
    cases = [(number % 2, *case) for number, case in enumerate(CASES[library])]  # 1: a tied head
    on_ranks(2, check_recipes, tmp_path, cases, seconds=500)


AXOLOTL_CONFIG = """
base_model: model
datasets: [{path: data.jsonl, ds_type: json, type: completion}]
dataset_prepared_path: prepared
dataset_num_proc: 1
sequence_len: 16
micro_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 3
optimizer: sgd
learning_rate: 0.3
bf16: false
"""


@pytest.mark.sweep
@pytest.mark.skipif("AXOLOTL_PYTHON" not in os.environ, reason="needs AXOLOTL_PYTHON")
def test_axolotl(tmp_path):
    import post_training

    start = post_training.load(post_training.save_model(tmp_path / "model")).state_dict()
    post_training.tokenizer().save_pretrained(tmp_path / "model")
    rows = ({"text": " ".join(f"w{n}" for n in row)} for row in TOKENS.tolist())
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "suregrad_plugin.py").write_text(block_with("class FusePlugin"))
    (tmp_path / "suregrad").symlink_to(Path(suregrad.__file__).parent)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "HF_HOME": str(tmp_path / "cache")}
    environment.update(AXOLOTL_DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    moves = {}
    for name, plugins in (("plain", ""), ("fused", block_with("plugins:"))):
        (tmp_path / "config.yml").write_text(f"{AXOLOTL_CONFIG}output_dir: {name}\n{plugins}")
        command = [os.environ["AXOLOTL_PYTHON"], "-m", "axolotl.cli.train", "config.yml"]
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        weights = post_training.load(tmp_path / name).state_dict()
        moves[name] = [weights[key] - each for key, each in start.items()]
    assert "stood in for it 6 times" in run.stdout
    assert "were built" not in run.stdout
    assert all(each.any() for each in moves["plain"])
    assert_same_gradients(moves["fused"], moves["plain"], 1e-4)
