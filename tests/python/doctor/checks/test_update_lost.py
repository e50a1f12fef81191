"""Updates that a warm-up hides, and an optimizer that never steps."""

import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler

import suregrad
from setups import Setup, causal_lm, classifier, mlp, tokens_for, with_lora
from suregrad.integrations.transformers import DoctorCallback
from ways_in import found_by, run_source, verdicts

WAYS = ["diagnose", pytest.param("run", marks=pytest.mark.sweep), "monitor"]
LOST = [("update_lost", "error")]


class OwnAdamW(torch.optim.AdamW):
    """For all that the doctor knows, it keeps what rounding takes."""

    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = {"AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD, "own": OwnAdamW}
SCHEDULES = {
    "linear": lambda x: lr_scheduler.LambdaLR(x, lambda step: min(step / 100, 1)),
    "endless": lambda x: lr_scheduler.LambdaLR(x, lambda step: step / 100),
    "far above the base": lambda x: lr_scheduler.LambdaLR(x, lambda step: min(step / 10, 1e4)),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, x.defaults["lr"], total_steps=1000),
}


def warming_up(dtype, rate, kind="AdamW", schedule="linear"):
    model = mlp().to(getattr(torch, dtype))
    for parameter in model.parameters():
        parameter.data = parameter.data.sign() * (0.25 + parameter.data.abs() / 2)
    _, loss, optimizer = classifier(model, optimizer=OPTIMIZERS[kind](model.parameters(), rate))
    scheduler = SCHEDULES[schedule](optimizer)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        scheduler.step()

    return Setup(model, step, optimizer)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("bfloat16", 1e-5), LOST),
        (("bfloat16", 1e-5, "SGD", "endless"), LOST),
        (("bfloat16", 1e-5, "own"), [("update_lost", "warning")]),
        (("bfloat16", 1e-2), []),
        (("float32", 1e-5), []),
        (("bfloat16", 1e-5, "AdamW", "far above the base"), []),
        (("bfloat16", 1e-2, "AdamW", "one cycle"), []),
    ],
    ids=str,
)
def test_a_warm_up_is_judged_at_its_peak(way, arguments, expected):
    assert sorted(set(found_by(way, warming_up, *arguments))) == expected


@pytest.mark.sweep
@pytest.mark.parametrize("fails", [True, False])
def test_a_warm_up_in_the_trainer(tmp_path, fails):
    model = (causal_lm(num_hidden_layers=1) if fails else with_lora(causal_lm())).bfloat16()
    for parameter in model.parameters() if fails else ():
        parameter.data += 0.1 * parameter.data.sign()
    data = [{"input_ids": row, "labels": row} for row in tokens_for(model, (16, 12))]
    settings = {"learning_rate": 1e-5 if fails else 1e-3, "warmup_steps": 100, "max_steps": 6}
    arguments = transformers.TrainingArguments(
        str(tmp_path), use_cpu=True, report_to=[], save_strategy="no", **settings
    )
    callback = DoctorCallback()
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
    if fails:
        with pytest.raises(suregrad.PreflightError, match="update_lost"):
            trainer.train()
    else:
        trainer.train()
    assert trainer.state.global_step == (0 if fails else 6)


@pytest.mark.parametrize("clears", ["never", "to None", "to zeros"])
def test_a_step_without_the_optimizer_is_found_at_once(clears):
    (model, loss, optimizer), calls = classifier(mlp()), itertools.count()

    def step():
        next(calls)
        if clears != "never":
            optimizer.zero_grad(set_to_none=clears == "to None")
        loss().backward()

    report = suregrad.diagnose(model, step, optimizer, steps=3)
    assert LOST[0] in verdicts(report)
    assert "optimizer.step() never ran" in " ".join(x.message for x in report.errors)
    assert next(calls) == 3


def test_an_optimizer_that_is_switched_off_is_found_at_once():
    (model, loss, optimizer), calls, is_on = classifier(mlp()), itertools.count(), False

    def step():
        next(calls)
        loss().backward()
        if is_on:
            optimizer.step()
        optimizer.zero_grad()

    assert LOST[0] in verdicts(suregrad.diagnose(model, step, optimizer))
    assert next(calls) == 2


class Accumulator:
    def __init__(self, optimizer, length, keeps_own_sums):
        self.optimizer, self.ends = optimizer, itertools.cycle([*[False] * (length - 1), True])
        self.sums = dict.fromkeys(optimizer.param_groups[0]["params"] if keeps_own_sums else (), 0)

    def add(self):
        for each in self.sums:
            self.sums[each], each.grad = self.sums[each] + each.grad, None
        if next(self.ends):
            for each in self.sums:
                each.grad, self.sums[each] = self.sums[each], 0
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize(("length", "keeps_own_sums"), [(8, True), (32, False)])
def test_an_accumulation_is_waited_for(length, keeps_own_sums):
    model, loss, optimizer = classifier(nn.Linear(8, 5))
    accumulator = Accumulator(optimizer, length, keeps_own_sums)

    def step():
        (loss() / length).backward()
        accumulator.add()

    assert suregrad.diagnose(model, step, optimizer, steps=1).ok


SCRIPT = """
import torch
model, x = torch.nn.Linear(8, 5), torch.randn(6, 8)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
for step in range(1, 999):
    model(x).square().mean().backward()
    print("pass", step)
    {}
"""


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("ending", "passes", "is_ok"),
    [
        ("optimizer.zero_grad(), scheduler.step()", 2, False),
        pytest.param("pass", 2, False, marks=pytest.mark.sweep),
        pytest.param(
            "step < 0 and optimizer.step(), model.zero_grad()", 33, False, marks=pytest.mark.sweep
        ),
        pytest.param(
            "step % 32 or (optimizer.step(), model.zero_grad())", 64, True, marks=pytest.mark.sweep
        ),
    ],
)
def test_how_long_a_script_is_waited_for(capsys, ending, passes, is_ok):
    report = run_source(SCRIPT.format(ending))
    assert (LOST[0] not in verdicts(report), report.ok) == (is_ok, is_ok)
    assert capsys.readouterr().out.split()[-1] == str(passes)
