"""Soft targets beside torch and TRL's chunked functions, and whole steps of TRL's trainers.

Usage: PYTHONPATH=examples python benchmarks/post_training.py [divergence] [logprobs] [head] [steps]
Each time is the median of runs taken in turn, forward plus backward.
"""

import functools
import statistics
import sys
import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import Tensor
from torch.nn import functional as F
from trl.trainer import distillation_trainer, utils

import post_train
import suregrad
from suregrad.bench import measure
from suregrad.bench.workloads import WORKLOADS, Workload, make_batch
from suregrad.fusion.head_call import Settings
from suregrad.fusion.trl import functions
from targets import CPU, Pass, in_turn

# SmolLM2-135M's head, and that of its teacher, SmolLM2-360M.
STUDENT, TEACHER = Workload("student", 1024, 576, 49_152), Workload("teacher", 1024, 960, 49_152)
BETAS = {"kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}


def with_gradients(loss_of: Any, *operands: Tensor, **options: Any) -> Pass:
    trained = [each for each in operands if each.requires_grad]
    return lambda: (
        (loss := loss_of(*operands, **options)).detach(),
        *torch.autograd.grad(loss, trained),
    )


def report(title: str, passes: dict[str, Pass], *, check: bool = True) -> None:
    """The first pass is the one that the others are compared with."""
    times, (first, *_), cells = in_turn(*passes.values(), repeats=3), passes.values(), []
    expected = first()
    for (name, run), seconds in zip(passes.items(), times, strict=True):
        found, peak = measure.peak_bytes(run, CPU)
        pairs = zip(found, expected, strict=True) if check else ()
        if not all(measure.relative_error(x, y.double()) < 1e-3 for x, y in pairs):
            raise RuntimeError(f"{name} disagrees with suregrad on {title}")
        extra = ((peak or 0) - sum(each.nbytes for each in found)) / 2**20
        cells.append(f"{name} {seconds:.2f} s ({seconds / times[0]:.2f}x) {extra:.0f} MiB")
    print(f"{title}: {' | '.join(cells)}", flush=True)


def unfused(input: Tensor, weight: Tensor, hidden: Tensor, rows: Tensor, kind: str) -> Tensor:
    s, t = F.linear(input, weight).log_softmax(-1), F.linear(hidden, rows).log_softmax(-1)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if kind != "jsd":
        return kl(s, t) if kind == "kl" else kl(t, s)
    mixture = torch.logaddexp(s, t) - 0.6931471805599453
    return (kl(mixture, s) + kl(mixture, t)) / 2


def of_trl(input: Tensor, weight: Tensor, hidden: Tensor, rows: Tensor, kind: str) -> Tensor:
    operands = input[None], hidden[None], weight, rows, torch.ones(1, len(input))
    return distillation_trainer._chunked_divergence_loss(*operands, BETAS[kind])[0]


def divergence() -> None:
    student, teacher = make_batch(STUDENT, CPU), make_batch(TEACHER, CPU)
    losses = {"suregrad": suregrad.linear_divergence, "eager": unfused, "TRL": of_trl}
    for kind, trained in (("kl", True), ("kl", False), ("jsd", True)):
        torch.compiler.reset()
        losses["compile"] = torch.compile(unfused)
        operands = student.input, student.weight.requires_grad_(trained)
        operands += teacher.input.detach(), teacher.weight.detach()
        passes = {name: with_gradients(x, *operands, kind=kind) for name, x in losses.items()}
        report(f"{kind}, {'trained' if trained else 'frozen'} head", passes)
    operands = student.input, student.weight, student.input.detach(), student.weight.detach()
    scales = {"far": -1.0, "KL near 1e-6": 1.0007}
    loss = suregrad.linear_divergence
    passes = {k: with_gradients(loss, *operands, teacher_logit_scale=x) for k, x in scales.items()}
    report("a teacher of the student's size", passes, check=False)


def logprobs() -> None:
    for name in ("smol-fp32", "smol-bf16"):
        for trained in (True, False):
            input, weight, target, _ = make_batch(WORKLOADS[name], CPU)
            ids = torch.randint(len(weight), (len(input), 64))
            losses = {
                "token_stats": lambda *x, y=target: suregrad.token_stats(*x, y).logprob.sum(),
                "token_logprobs": lambda *x, y=ids: suregrad.token_logprobs(*x, y).sum(),
                "top_logprobs": lambda *x: suregrad.top_logprobs(*x, 64).logprobs.sum(),
            }
            weight.requires_grad_(trained)
            passes = {key: with_gradients(x, input, weight) for key, x in losses.items()}
            report(f"{name}, {'trained' if trained else 'frozen'}, K = 64", passes, check=False)


def head() -> None:
    """What TRL's SFT trainer asks of its head, with no token ignored."""
    input, weight, target, _ = make_batch(STUDENT, CPU)
    options = (
        None,
        target,
        1.0,
        utils._CHUNKED_LOGPROB_CHUNK_SIZE,
        None,
        1.0,
        ("entropy", "is_top1"),
    )
    losses = {
        "suregrad": lambda *x: functions.log_probs(Settings(), *x, *options)[0].sum(),
        "TRL": lambda *x: utils._ChunkedLogProbFunction.apply(*x, *options)[0].sum(),
    }
    for trained in (True, False):
        weight.requires_grad_(trained)
        passes = {name: with_gradients(x, input, weight) for name, x in losses.items()}
        report(f"log-probabilities, {'trained' if trained else 'frozen'} head", passes)


def sft_trainer(model: Any, folder: str, steps: int) -> Any:
    """4 records of 384 tokens, of which the last quarter is the answer."""
    rows = torch.randint(3, 49_152, (4, 384)).tolist()
    data = [{"input_ids": x, "labels": [-100] * 288 + x[288:]} for x in rows]
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config = trl.SFTConfig(
        folder, max_steps=steps, save_strategy="no", disable_tqdm=True, **settings
    )
    lora = peft.LoraConfig(r=8, task_type="CAUSAL_LM")
    return trl.SFTTrainer(
        model, config, train_dataset=datasets.Dataset.from_list(data), peft_config=lora
    )


def steps() -> None:
    """On one trainer, so that the fused and the stock step take the same batches."""
    for method in ("sft", "dpo", "grpo", "distill"):
        with tempfile.TemporaryDirectory() as folder:
            model, settings = (
                post_train.load(post_train.STUDENT),
                {"output_dir": folder, "max_steps": 3},
            )
            trainer = (
                sft_trainer(model, folder, 3)
                if method == "sft"
                else post_train.make_trainer(method, model, post_train.TEACHER, **settings)
            )
            trainer.remove_callback(transformers.PrinterCallback)
            ratios = time_steps(trainer, model)
        print(
            f"{method}: a stock step takes {statistics.median(ratios):.2f} times a fused one",
            flush=True,
        )


def time_steps(trainer: Any, model: Any) -> list[float]:
    """Each step's forward and backward run both ways. Sampling, which both share, is left out."""
    ratios, compute_loss = [], trainer.compute_loss

    def timed(*args: Any, **kwargs: Any) -> Tensor:
        def run(prepare: Any) -> None:
            prepare(model)
            compute_loss(*args, **kwargs).backward()

        stock, fused = in_turn(lambda: run(suregrad.unfuse), lambda: run(suregrad.fuse), repeats=1)
        ratios.append(stock / fused)
        model.zero_grad()
        return compute_loss(*args, **kwargs)

    trainer.compute_loss = timed
    trainer.train()
    if not suregrad.fusion_report(model).calls:
        raise RuntimeError("The trainer went round the fused head, so there is nothing to compare.")
    return ratios


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in (divergence, logprobs, head, steps):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
