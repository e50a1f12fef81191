"""`selftest`: the devices and dtypes that it reaches, and the faults that it finds."""

import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch

import suregrad
from spoiling import FAULTS, Fault, Spoiling
from support import needs_python_devices, run_python
from suregrad.backends import first_use
from suregrad.cli import main
from suregrad.doctor.tools import selftest, selftest_devices
from suregrad.doctor.tools.selftest_cases import CASES

ONE_ROW = FAULTS["one wrong row"].spoil


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(selftest, "CASES", {x: CASES[x] for x in names})


def when(shows):
    return Fault(ONE_ROW, shows)


def whole_numbers(tensors):
    return [x for x in tensors if not x.is_floating_point()]


@pytest.mark.parametrize(
    ("case", "op", "fault"),
    [
        ("gather", "aten.gather.default", when(lambda given: 0 in given[1].stride())),
        ("index_select", "aten.index_select.default", when(lambda x: x[1].stride() == (2,))),
        ("masks", "aten.where.self", when(lambda given: not given[0].is_contiguous())),
        (
            "booleans",
            "aten.bitwise_and.Tensor",
            when(lambda given: given[0].is_contiguous() and given[0].storage_offset()),
        ),
        pytest.param(
            "nonzero",
            "aten.nonzero.default",
            when(lambda given: given[0].numel() > 2**16),
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            "softmax",
            "aten._softmax.default",
            when(lambda given: 513 <= given[0].shape[-1] <= 896),
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["expanded", "strided", "strided mask", "offset mask", "long mask", "a band of lengths"],
)
def test_a_fault_that_needs_one_layout_or_size(case, op, fault, only):
    only(case)
    with Spoiling(op, fault):
        report = suregrad.selftest(dtype=torch.float32)
    assert [(x.kind, x.op) for x in report.findings] == [("wrong_result", op)]
    assert case in report.findings[0].message


def test_it_runs_backward_in_any_mode_and_keeps_the_seed(only, tmp_path):
    only("dropout", "clamp")
    seed = torch.get_rng_state()
    with Spoiling("aten.where.self"), torch.inference_mode():
        report = suregrad.selftest(torch.device("cpu"), "float32", save_to=tmp_path)
    assert (report.findings[0].op, report.findings[0].phase) == ("aten.where.self", "backward")
    assert Path(report.findings[0].reproducer).exists()
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_refusal_of_our_own_loss_is_a_finding(only, monkeypatch):
    only("suregrad.linear_cross_entropy with reduction=sum")
    monkeypatch.setattr(selftest, "_SHAPES", selftest._SHAPES[:1])
    first_use.forget()
    with Spoiling("aten.clamp.default"):
        monkeypatch.setattr(first_use, "_TOLERANCE", dict.fromkeys(first_use._TOLERANCE, -1))
        report = suregrad.selftest(dtype=torch.float32)
    assert [x.kind for x in report.errors] == ["wrong_result"]


@pytest.mark.parametrize(
    ("name", "package"),
    [("dml", "torch_directml"), ("privateuseone:0", "torch_directml"), ("npu", "torch_npu")],
)
def test_a_missing_package_is_named(name, package, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=f"device {name} cannot be used: .*package {package}"):
        suregrad.selftest(name)
    assert main(["selftest", "--device", name]) == 2
    assert package in capsys.readouterr().err


def test_directml_gets_the_index(monkeypatch):
    asked = []
    module = types.SimpleNamespace(device=lambda *index: asked.append(index) or "cpu")
    monkeypatch.setitem(sys.modules, "torch_directml", module)
    for name in ("dml", "directml:1"):
        assert selftest_devices.open_device(name) == torch.device("cpu")
    assert asked == [(), (1,)]


@pytest.mark.parametrize("dtype", [torch.int64, "float8", 32])
def test_a_dtype_that_is_none_of_ours(dtype):
    with pytest.raises(ValueError, match="must be None or one of float32"):
        suregrad.selftest(dtype=dtype)


STAND_IN = """
import imitated_device

def device(index=0):
    return imitated_device.DEVICE
"""


@pytest.mark.sweep
@needs_python_devices
def test_on_an_imitation_of_directml(tmp_path, monkeypatch):
    (tmp_path / "torch_directml.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    reports = json.loads(run_python(Path(__file__).with_name("selftest_on_directml.py")).stdout)

    found = {(x["op"], x["phase"]) for x in reports["faulty"]["findings"]}
    assert found == {
        ("aten.nll_loss_backward.default", "backward"),
        ("aten.mul.Tensor", "forward"),
        ("aten.addcdiv_.default", "optimizer"),
        ("aten._softmax.default", "forward"),
    }

    gaps = reports["with gaps"]
    assert gaps["ok"]
    assert [line.split(":")[0] for line in gaps["unchecked"]] == [
        "torch.bfloat16 on imitation",
        "aten.gelu.default in torch.float32",
        "aten.gelu.default in torch.float16",
    ]
    assert [x["op"] for x in reports["behind a gap"]["findings"]] == ["aten.gelu_backward.default"]

    for name in ("bfloat16", "float64", "float64, by trying"):
        assert not reports[name]["ok"]
        assert not reports[name]["findings"]
        assert name.split(",")[0] in reports[name]["unchecked"][0]
    assert reports["status"] == 2
