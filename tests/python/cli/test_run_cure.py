"""`suregrad run --cure`, and the cures that `suregrad run` tries, on an unchanged script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import faulty_kernels
import small_training
from support import needs_python_devices
from suregrad.cli import main
from suregrad.doctor import detours

FAULTS = [
    "float_times_bool",
    "attention_of_nan",
    "softmax_of_some_lengths",
    "zero_gradient_per_token",
    "update_skips_strided",
]


@pytest.fixture
def run(tmp_path, capfd):
    """Gives the exit status, the report, the script's losses and what was printed."""

    def run_script(options, *words):
        losses = tmp_path / "losses.json"
        status = main(["run", "--json", *options, small_training.__file__, str(losses), *words])
        out, err = capfd.readouterr()
        curve = json.loads(losses.read_text()) if losses.exists() else None
        return status, json.loads(out), curve, err

    yield run_script
    faulty_kernels._installed.close()
    for each in detours.installed():
        each.remove()


def healthy_curve(dtype=torch.float32):
    return pytest.approx(small_training.losses_of(*small_training.make(dtype)), rel=1e-4)


@pytest.mark.parametrize("faults", [[], ["zero_gradient_per_token"], FAULTS], ids=len)
def test_the_script_trains_to_the_healthy_curve(run, faults):
    healthy = healthy_curve()
    status, report, curve, err = run(["--cure"], *faults)
    assert (status, report["findings"], curve) == (0, [], healthy)
    assert len(report["detours"]) == err.count("suregrad.detour(") == len(faults)


def test_a_whole_step_is_checked_after_the_last_detour(run):
    once = run(["--cure", "--steps", "1"])[1]["verified"]["operation"]
    report = run(["--cure", "--steps", "1"], "update_skips_strided")[1]
    assert report["verified"]["operation"] > 1.8 * once


@pytest.mark.sweep
def test_the_scripts_own_preflight_cures_too(tmp_path, capfd):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, suregrad\n"
        "model = torch.nn.Linear(3, 3)\n"
        "step = lambda: (model(torch.ones(3)) * torch.ones(3).bool()).sum()\n"
        "suregrad.preflight(model, step)\n"
        "step().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
    )
    with faulty_kernels.float_times_bool():
        try:
            assert main(["run", "--cure", str(script)]) == 0
        finally:
            for each in detours.installed():
                each.remove()
    assert 'suregrad.detour("aten.mul.Tensor"' in capfd.readouterr().err


def test_what_cannot_be_cured_stops_the_script_with_nothing_installed(tmp_path, capfd):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Linear(3, 3)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "(model(torch.ones(3)) * torch.ones(3).bool()).exp().sum().backward()\n"
        "optimizer.step()\n"
        "print('stepped')\n"
    )
    with faulty_kernels.float_times_bool(), faulty_kernels.wrong_exponential():
        assert main(["run", "--cure", str(script)]) == 1
    out = capfd.readouterr().out
    assert "aten.exp.default" in out
    assert "stepped" not in out
    assert not detours.installed()


def test_a_script_whose_compiled_graph_is_faulty_runs_eagerly(run):
    healthy = healthy_curve()
    status, report, curve, _ = run(["--cure"], "--compile")
    assert (status, curve) == (0, healthy)
    assert [(x["op"], x["via"]) for x in report["detours"]] == [("torch.compile", "eager")]


PREPARING = """
import sys, torch, faulty_kernels
torch.manual_seed(0)
faulty_kernels.install(faulty_kernels.softmax_of_some_lengths)
x, lengths = torch.randn(4, 5), [4 * n for n in range(1, int(sys.argv[1]))] + [5]
targets = [x.repeat(1, 20)[:, :n].softmax(-1) for n in lengths][-1]
model = torch.nn.Linear(5, 5)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    optimizer.zero_grad()
    (model(x).softmax(-1) - targets).square().sum().backward()
    optimizer.step()
print("the labels are right:", torch.allclose(targets, x.exp() / x.exp().sum(-1, keepdim=True)))
"""


@pytest.mark.parametrize("calls", [1, pytest.param(20, marks=pytest.mark.sweep)])
def test_what_the_script_computes_before_training_is_cured_too(run, tmp_path, capfd, calls):
    """After many other calls it goes unchecked, so the script has to start again."""
    (tmp_path / "train.py").write_text(PREPARING)
    assert main(["run", "--cure", str(tmp_path / "train.py"), str(calls)]) == 0
    out, err = capfd.readouterr()
    assert re.findall("the labels are right: (.*)", out) == ["True"]
    assert ("running the script again" in err) == (calls > 1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fault", "cure"),
    [("attention_of_nan", "math attention"), ("gelu_of_nan_in_16_bits", "float32")],
)
def test_without_cure_it_says_which_way_of_running_helps(run, fault, cure):
    status, report, curve, err = run([], "--bfloat16", fault)
    tried = {"float32": "does not cure it", "math attention": "does not cure it", cure: "cures it"}
    assert (status, report["findings"][0]["cures"], curve) == (1, tried, None)
    assert f"running the script again, to try {cure}" in err


@pytest.mark.sweep
def test_a_fault_that_does_not_come_again_is_not_called_cured(run):
    with faulty_kernels.zero_gradient_per_token():  # in this process alone
        report = run([])[1]
    assert "did not come again" in report["findings"][0]["cures"]["math attention"]


@pytest.mark.sweep
def test_the_real_command_cures_and_ends_cleanly(tmp_path):
    losses, script = tmp_path / "losses.json", Path(small_training.__file__)
    command = [sys.executable, "-m", "suregrad", "run", "--cure", script, losses, *FAULTS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("suregrad found no error. It verified 100% of the operations.")
    assert json.loads(losses.read_text()) == healthy_curve()


ON_A_FAULTY_DEVICE = """
import torch
from imitated_device import DEVICE

model = torch.nn.Linear(4, 5).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    x, y = torch.randn(6, 4).to(DEVICE), torch.randint(5, (6,)).to(DEVICE)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y, reduction="none").mean().backward()
    optimizer.step()
"""


@pytest.mark.sweep
@needs_python_devices
def test_on_a_faulty_device_it_tries_the_cpu(tmp_path):
    (tmp_path / "train.py").write_text(ON_A_FAULTY_DEVICE)
    command = [sys.executable, "-m", "suregrad", "run", "--json", tmp_path / "train.py"]
    environment = {**os.environ, "PYTHONPATH": str(Path(small_training.__file__).parent)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1, result.stderr
    assert json.loads(result.stdout)["findings"][0]["cures"] == {"the CPU": "cures it"}
