"""The doctor on a model that DeepSpeed trains, on two ranks."""

import tempfile
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

import suregrad
from engine_setups import import_deepspeed, needs, zero_config
from ranks import named, on_ranks
from suregrad.doctor.tools.run import run_script
from suregrad.doctor.tools.script_steps import Script, ScriptError

pytestmark = [needs("deepspeed"), pytest.mark.sweep]


def training(stage, dtype=torch.float32, last=nn.Identity):
    """Its gradients overflow ZeRO's bucket, so that some leave `.grad` during backward."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), last())
    groups = [{"params": [x for x in model.parameters() if x.ndim == ndim]} for ndim in (2, 1)]
    warm_up = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.1}}
    half = {"bf16": {"enabled": dtype == torch.bfloat16}}
    config = zero_config(stage, gradient_accumulation_steps=2, scheduler=warm_up, **half)
    optimizer = torch.optim.AdamW(groups)
    engine, *_ = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(dist.get_rank())

    def step():
        x = torch.randn(2, 64, dtype=dtype)
        engine.backward(F.cross_entropy(engine(x), x.argmax(1)))
        engine.step()

    return model, step, optimizer


def weights_after(model, step):
    for _ in range(4):
        step()
    return torch.cat([x.detach().flatten() for x in model.parameters()])


def run(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.py")
        path.write_text(
            f"import torch\nfrom {__name__} import training, weights_after\n"
            f"weights_after(*training{arguments}[:2])"
        )
        return run_script(Script(path))


def check_on_ranks():
    for case in (0, torch.bfloat16), (1, torch.float32), (2, torch.float32), (2, torch.bfloat16):
        with named(*case):
            expected = weights_after(*training(*case)[:2])
            model, step, optimizer = training(*case)
            suregrad.diagnose(model, step)
            reports = [suregrad.diagnose(model, step, optimizer)]
            assert torch.equal(weights_after(model, step), expected)
            for report in (*reports, run(*case)):
                assert (report.ok, report.findings) == (True, []), str(report)
                assert "parameter" not in report.verified
                assert "DeepSpeed" in report.unchecked[-1]

    assert suregrad.diagnose(*training(0)).verified["parameter"] == 4
    report = suregrad.diagnose(*training(2, last=lambda: nn.Softmax(-1)))
    assert [each.kind for each in report.errors] == ["bad_loss_input"]

    model, step, optimizer = training(2)
    suregrad.Monitor(model, optimizer)
    with pytest.warns(suregrad.TrainingWarning, match="DeepSpeed"):
        weights_after(model, step)

    with pytest.raises(ValueError, match="ZeRO-3"):
        suregrad.diagnose(*training(3))
    with pytest.raises(ScriptError, match="ZeRO-3"):
        run(3, torch.float32)


def test_it_checks_the_operations_and_says_what_it_cannot_see():
    on_ranks(2, check_on_ranks, seconds=400)
