"""`suregrad run`, `selftest` and `info`."""

import json
import textwrap

import pytest
import torch

import faults
import suregrad
from setups import zero_nll_backward
from support import run_python
from suregrad.cli import main
from suregrad.doctor.tools import selftest

HEAD = """
import sys, torch
from pathlib import Path
from torch import nn
from torch.nn import functional as F
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5))
optimizer = torch.optim.AdamW(model.parameters())
x, y = torch.randn(6, 8), torch.randint(5, (6,))
"""
LOOP = """
for step in range(1, 7):
    optimizer.zero_grad()
    try:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    except Exception:
        continue
    print("step", step, *sys.argv[1:])
"""


@pytest.fixture
def run(tmp_path, capfd):
    def run_script(*parts, options=(), arguments=()):
        script = tmp_path / "train.py"
        script.write_text("\n".join(map(textwrap.dedent, parts)))
        status = main(["run", "--json", *options, str(script), *arguments])
        out, err = capfd.readouterr()
        return status, json.loads(out) if out else None, err

    return run_script


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def test_a_healthy_script_is_stopped_after_its_first_steps(run):
    backward = torch.autograd.backward
    status, report, err = run(HEAD, LOOP, options=["--steps", "3"], arguments=["--json", "-x"])
    assert (status, report["findings"], report["unchecked"]) == (0, [], [])
    assert report["verified"]["parameter"] == 4
    assert "step 2 --json -x" in err
    assert "step 3" not in err
    assert torch.autograd.backward is backward


def test_the_options_of_the_script_are_not_taken_for_abbreviations(run):
    status, _, err = run(HEAD, LOOP, arguments=["--s", "1", "--cont"])
    assert status == 0
    assert "step 1 --s 1 --cont" in err
    with pytest.raises(SystemExit, match="2"):
        run(HEAD, LOOP, options=["--cont"])


def test_warnings_are_shown_before_the_script_goes_on(run):
    forgotten = "model[1] = nn.Dropout(); model.eval()"
    status, _, err = run(HEAD, forgotten, LOOP, "sys.exit(3)", options=["--continue"])
    assert err.index("wrong_mode") < err.index("the script goes on") < err.index("step 3")
    assert status == 2  # its own status could be taken for the doctor's
    assert "SystemExit: 3" in err


PREFLIGHT = "import suregrad; suregrad.preflight(model, lambda: model(x).exp().sum(), optimizer)"


def test_the_steps_of_the_scripts_own_preflight_are_not_its_training(run):
    backward = torch.autograd.backward
    status, report, err = run(HEAD, PREFLIGHT, LOOP, options=["--continue"])
    assert (status, kinds(report), "step 6" in err) == (0, [], True)
    status, report, _ = run(HEAD, PREFLIGHT, LOOP.replace("optimizer.zero_grad()", ""))
    assert (status, kinds(report)) == (1, ["bad_accumulation"])
    assert torch.autograd.backward is backward


@pytest.mark.sweep
def test_the_scripts_own_checks_give_their_report(run):
    assert run(HEAD, PREFLIGHT)[0] == 0
    status, report, _ = run(HEAD, "model[0] = nn.Linear(8, 16)", PREFLIGHT, LOOP)
    assert (status, kinds(report)) == (1, ["not_in_optimizer"])
    late = "import suregrad; suregrad.Monitor(model, optimizer); model[0].bias.grad /= 0"
    status, report, _ = run(HEAD, LOOP, late, "optimizer.step()", options=["--continue"])
    assert (status, kinds(report)) == (1, ["non_finite"])


@pytest.mark.sweep
def test_a_module_with_relative_imports(tmp_path, monkeypatch, capfd):
    (tmp_path / "a_project").mkdir()
    (tmp_path / "a_project" / "parts.py").write_text(HEAD)
    (tmp_path / "a_project" / "train.py").write_text(f"from .parts import *{LOOP}")
    monkeypatch.chdir(tmp_path)
    assert main(["run", "-m", "a_project.train", "-m", "x"]) == 0
    assert capfd.readouterr().out.startswith("step 1 -m x\nsuregrad found no error.")
    assert main(["run", "-m", "a_project.absent"]) == 2
    assert "No module named a_project.absent" in capfd.readouterr().err


def test_it_may_go_on_to_its_end(run):
    status, _, err = run(HEAD, LOOP, options=["--continue"])
    assert status == 0
    assert "step 6" in err


@pytest.mark.sweep
def test_a_script_that_updates_by_hand_may_go_on_too(run):
    loop = """
    del optimizer
    for step in range(1, 7):
        F.cross_entropy(model(x), y).backward()
        for each in model.parameters():
            each.data -= each.grad
        model.zero_grad()
        print("step", step, "watched" * (torch.autograd.backward.__module__ != "torch.autograd"))
    """
    status, report, err = run(HEAD, loop, options=["--continue"])
    assert (status, report["findings"]) == (0, [])
    assert "step 1 watched" in err
    assert "step 6 \n" in err


def test_a_fault_stops_it_before_step_1(run):
    with zero_nll_backward():
        status, report, err = run(HEAD, LOOP, options=["--continue"])
    assert (status, kinds(report)) == (1, ["wrong_result"])
    assert report["findings"][0]["op"] == "aten.nll_loss_backward.default"
    assert "train.py:" in report["findings"][0]["source"][0]
    assert "step 1" not in err


def test_a_stale_optimizer(run):
    status, report, _ = run(HEAD, "model[2] = nn.Linear(16, 5)", LOOP)
    assert (status, kinds(report)) == (1, ["not_in_optimizer"])
    assert report["findings"][0]["parameters"] == ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    "loop",
    [
        """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        while True:
            for _ in range(3):
                with torch.autocast("cpu", torch.float16):
                    scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        """,
        """
        teacher = nn.Linear(8, 5)
        while True:
            with torch.no_grad():
                wanted = teacher(x)
            F.mse_loss(model.forward(x), wanted).backward()
            optimizer.step(), optimizer.zero_grad()
        """,
        """
        critic = nn.Linear(5, 1)
        other = torch.optim.SGD(critic.parameters(), 0.1)
        while True:
            for _ in range(3):
                other.zero_grad(), critic(model(x).detach()).mean().backward(), other.step()
            optimizer.zero_grad(), critic(model(x)).mean().backward(), optimizer.step()
        """,
        """
        del optimizer
        while True:
            F.cross_entropy(model(x), y).backward()
            for each in model.parameters():
                each.data -= each.grad
            model.zero_grad()
        """,
        """
        weight = torch.randn(8, 5, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        while True:
            F.cross_entropy(x @ weight, y).backward(), optimizer.step()
        """,
    ],
    ids=["scaler", "teacher", "two models", "no optimizer", "no module"],
)
@pytest.mark.sweep
def test_other_healthy_loops(run, loop):
    status, report, _ = run(HEAD, loop)
    assert (status, report["findings"]) == (0, [])


@pytest.mark.parametrize(("factor", "found"), [("1", []), ("torch.nan", ["compile_mismatch"])])
@pytest.mark.sweep
def test_a_compiled_model_is_run_compiled_too(run, factor, found):
    torch.compiler.reset()
    backend = f"lambda graph, inputs: lambda *given: [{factor} * graph(*given)[0]]"
    status, report, _ = run(HEAD, f"model = torch.compile(model, backend={backend})", LOOP)
    assert (status, kinds(report)) == (len(found), found)
    assert report["verified"]["compiled step"] >= 1


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("print(1)", "without a backward pass"),
        ("raise KeyError('oops')", "KeyError: 'oops'"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("def f(:", "SyntaxError"),
        (HEAD + "model(x).sum().backward(); 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_script_that_trains_nothing_gives_status_2(run, script, text):
    status, report, err = run(script)
    assert (status, report) == (2, None)
    assert text in err


def test_the_command_in_a_process_of_its_own(tmp_path):
    (tmp_path / "beside.py").write_text(HEAD)
    loader = "x, y = next(iter(torch.utils.data.DataLoader(list(zip(x, y)), 6, num_workers=1)))"
    (tmp_path / "train.py").write_text(f"from beside import *\n{loader}{LOOP}")
    out = run_python("-m", "suregrad", "run", tmp_path / "train.py").stdout
    assert out.startswith("step 1\nsuregrad found no error.")


@pytest.mark.sweep
def test_selftest_passes_here(capsys):
    assert main(["selftest", "--dtype", "float32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verified"]["operation"] > 10_000


@pytest.mark.parametrize(
    ("op", "applies"),
    [
        ("aten.nll_loss_backward.default", lambda x: x.shape[0] > 1),
        ("aten.addcdiv_.default", lambda x: not x.is_contiguous()),
        ("aten._softmax.default", lambda x: x.shape[-1] > 4096),
    ],
)
@pytest.mark.sweep
def test_selftest_finds_a_fault_of_one_layout_or_size(op, applies, capsys, monkeypatch):
    names = "softmax", "plain AdamW", "cross_entropy with reduction=none"
    monkeypatch.setattr(selftest, "CASES", {name: selftest.CASES[name] for name in names})
    with faults.Breaking(op, lambda x: applies(x) and x.zero_()):
        assert main(["selftest", "--dtype", "bfloat16", "--json"]) == 1
    assert [each["op"] for each in json.loads(capsys.readouterr().out)["findings"]] == [op]


@pytest.mark.parametrize("device", ["nonsense", "meta", "cuda:99"])
def test_selftest_on_a_device_that_is_not_there(device, capsys):
    assert main(["selftest", "--device", device]) == 2
    assert "cannot be used" in capsys.readouterr().err


def test_a_crash_of_the_command_is_not_taken_for_a_finding(capsys, monkeypatch):
    monkeypatch.setattr(selftest, "run", lambda *given: {}["missing"])
    assert main(["selftest"]) == 2
    assert "KeyError: 'missing'" in capsys.readouterr().err


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["torch"], facts["isa"]) == (torch.__version__, suregrad.backend_info()["isa"])
    assert facts["version"] == 1
    machine = {"platform", "processor", "torch_cpu_capability", "devices"}
    assert facts.keys() >= {"suregrad", "python", *machine, *suregrad.backend_info()}


@pytest.mark.sweep
def test_a_teacher_that_is_detached_but_not_frozen(run):
    loop = """
    teacher = nn.Linear(8, 5)
    while True:
        optimizer.zero_grad()
        F.mse_loss(model(x), teacher(x).detach()).backward()
        optimizer.step()
    """
    status, report, _ = run(HEAD, loop)
    assert (status, report["findings"]) == (0, [])
    assert "no gradient and no optimizer" in report["unchecked"][0]


@pytest.mark.sweep
def test_a_critic_whose_bias_cancels_in_its_own_loss(run):
    loop = """
    critic = nn.Linear(5, 1)
    other, real = torch.optim.RMSprop(critic.parameters()), torch.randn(4, 5)
    while True:
        optimizer.zero_grad()
        critic(model(x)).mean().backward()
        optimizer.step()
        other.zero_grad()
        (critic(real).mean() - critic(model(x[:4]).detach()).mean()).backward()
        other.step()
    """
    status, report, _ = run(HEAD, loop)
    assert (status, report["findings"]) == (0, [])


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.sweep
def test_a_model_with_lazy_layers(run):
    lazy = """
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.LazyLinear(5))
    optimizer = torch.optim.AdamW(model.parameters())
    """
    status, report, err = run(HEAD, lazy, LOOP)
    assert status == 0, err
    assert (report["findings"], report["verified"]["parameter"]) == ([], 4)
