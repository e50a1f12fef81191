"""A check is one file, and `diagnose`, `suregrad run` and `Monitor` all find it."""

import json
import sys

import pytest
import torch

import suregrad
from setups import classifier, mlp
from suregrad.cli import main
from suregrad.doctor import checks

NEW_CHECK = """
from suregrad.doctor.checks import Check


class LargeDecay(Check):
    decayed = ()

    def before_optimizer_step(self, trace, optimizer):
        groups = [group for group in optimizer.param_groups if group["weight_decay"] > 1]
        self.decayed = [x for group in groups for x in group["params"]]

    def conclude(self, review):
        review.add("large_decay", self.decayed, "a weight decay above 1.", "Lower it.")

    def monitor_gradients(self, step):
        if decayed := [x for x, group in step.groups.items() if group["weight_decay"] > 1]:
            step.stop(step.finding("large_decay", decayed, "had a decay above 1.", "Lower it."))
"""
SCRIPT = """
import torch
model = torch.nn.Linear(8, 5)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=2)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(6, 8)).square().sum().backward()
    optimizer.step()
"""


@pytest.fixture
def new_check(tmp_path, monkeypatch):
    """As if the file lay in doctor/checks."""
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/large_decay.py").write_text(NEW_CHECK)
    monkeypatch.setattr(checks, "__path__", [*checks.__path__, str(tmp_path / "checks")])
    yield
    del sys.modules["suregrad.doctor.checks.large_decay"], checks.large_decay


def setup_with(weight_decay):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay)
    return classifier(model, optimizer=optimizer)


def test_diagnose_runs_a_new_check(new_check):
    assert [x.kind for x in suregrad.diagnose(*setup_with(2)).findings] == ["large_decay"]
    assert suregrad.diagnose(*setup_with(0.1)).findings == []


def test_run_runs_a_new_check(new_check, tmp_path, capfd):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert main(["run", "--json", str(tmp_path / "train.py")]) == 1
    (finding,) = json.loads(capfd.readouterr().out)["findings"]
    assert (finding["kind"], finding["parameters"]) == ("large_decay", ["weight", "bias"])


def test_a_monitor_runs_a_new_check(new_check):
    model, step, optimizer = setup_with(2)
    step().backward()
    with suregrad.Monitor(model, optimizer), pytest.raises(suregrad.TrainingError) as caught:
        optimizer.step()
    assert [x.kind for x in caught.value.report.findings] == ["large_decay"]


@pytest.mark.parametrize("check", checks.registered(), ids=lambda check: type(check).__name__)
def test_each_check_says_what_it_does(check):
    text = sys.modules[type(check).__module__].__doc__
    assert all(f"\n{heading}:" in text for heading in ("Observes", "Concludes", "Excuses"))
