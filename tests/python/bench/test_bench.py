"""`suregrad bench`, on shapes too small to time."""

import json
import re
import sys
import types

import pytest
import torch

from suregrad.bench import contenders, lstm, measure, step
from suregrad.cli import main

TINY = ["bench", "--tokens", "40", "--hidden", "16", "--vocab", "300", "--repeats", "1"]
SLOW_PEERS = ["eager", "compile"]


def test_json_has_every_measurement(capsys):
    assert (
        main(
            [
                *TINY,
                "--ignored",
                "0.5",
                "--reduction",
                "none",
                "--peers",
                "eager",
                "chunked",
                "--json",
            ]
        )
        == 0
    )
    (result,) = json.loads(capsys.readouterr().out)["results"]
    ours, eager, chunked = result["rows"]
    for row in (ours, eager):
        assert row["seconds"] > 0
        assert row["gflops"] == pytest.approx(6 * 20 * 16 * 300 / row["seconds"] / 1e9)
        assert row["loss_error"] < 1e-6
        assert 0 < row["gradient_error"] < 1e-5
    assert chunked["seconds"] or chunked["unavailable"]
    assert result["peak_gflops"] > 0


def test_the_table_says_why_a_peer_was_left_out(capsys):
    assert (
        main(
            [
                *TINY,
                "--softcap",
                "30",
                "--dtype",
                "float16",
                "--frozen",
                "--peers",
                "eager",
                "chunked",
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    for words in (
        "GFLOP/s",
        "bare FMA loop",
        "chunked was not run",
        "x the best peer",
        "within bounds",
    ):
        assert words in printed


def test_rows_for_comparison_are_timed_but_are_no_peers(capsys):
    assert main([*TINY, "--peers", "eager", "products", "portable", "1GiB", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    ours, eager, products, *variants = result["rows"]
    assert result["speedup"] == eager["seconds"] / ours["seconds"]
    assert products["seconds"] > 0
    assert [0 < row["gradient_error"] < 1e-5 for row in variants] == [True, True]


def test_other_libraries_run_where_they_import(capsys, monkeypatch):
    def stand_in(e, c, targets, softcap, reduction):
        return torch.nn.functional.cross_entropy(e @ c.T, targets, reduction=reduction)

    library = types.SimpleNamespace(linear_cross_entropy=stand_in)
    monkeypatch.setitem(sys.modules, "cut_cross_entropy", library)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    assert main([*TINY, "--peers", "cce", "liger", "products"]) == 0
    printed = capsys.readouterr().out
    assert "liger was not run" in printed
    assert re.search(r"cce +1 ", printed)


@pytest.mark.parametrize(("probe_seconds", "left_out"), [(0.5, ["eager"]), (1.0, SLOW_PEERS)])
def test_hopeless_peers_are_left_out(capsys, monkeypatch, probe_seconds, left_out):
    monkeypatch.setattr(measure, "seconds", lambda function, device: probe_seconds)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert main([*TINY, "--vocab", "20000", "--peers", *SLOW_PEERS, "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    reasons = {row["name"]: row["unavailable"] for row in result["rows"] if row["unavailable"]}
    assert reasons == dict.fromkeys(
        left_out, f"one pass would take about {64 * probe_seconds:.0f} s"
    )


def test_a_wrong_result_is_status_1(capsys, monkeypatch):
    right = contenders.linear_cross_entropy
    monkeypatch.setattr(
        contenders, "linear_cross_entropy", lambda *x, **options: right(*x, **options) * torch.nan
    )
    assert main([*TINY, "--peers", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["results"][0]["rows"][0]["loss_error"] == "nan"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "huge"], "no workload 'huge'"),
        ([*TINY, "--device", "abacus"], "--device abacus"),
        ([*TINY, "--memory-budget", "1"], "least"),
    ],
)
def test_what_cannot_run_is_status_2(capsys, arguments, words):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


@pytest.fixture
def tiny_step(monkeypatch):
    sizes = {"vocab_size": 300, "hidden_size": 72, "intermediate_size": 96}
    monkeypatch.setattr(step, "_SIZES", step._SIZES | sizes)
    for name, workload in step.WORKLOADS.items():
        monkeypatch.setitem(step.WORKLOADS, name, workload._replace(tokens=(2, 24), layers=1))
    return ["bench", "--repeats", "1", "--json"]


@pytest.mark.parametrize("name", ["step-lora-fp32", "step-full-fp32"])
def test_a_step_is_compared_with_its_peers(capsys, tiny_step, name):
    assert main([*tiny_step, name, "--peers", "eager", "onednn"]) == 0
    rows = json.loads(capsys.readouterr().out)["steps"][name]
    assert [row["name"] for row in rows] == ["eager", "onednn", "suregrad"]
    assert 0 < rows[-1]["gradient_error"] < 1e-5


@pytest.mark.parametrize("hopeless", [False, True])
def test_peers_that_cannot_multiply_bfloat16_use_float32(capsys, monkeypatch, tiny_step, hopeless):
    monkeypatch.setattr(step, "_is_hopeless", lambda dtype: hopeless)
    assert main([*tiny_step, "step-lora-bf16", "--peers", "eager"]) == 0
    *others, ours = json.loads(capsys.readouterr().out)["steps"]["step-lora-bf16"]
    assert [x["name"] for x in others] == (
        ["eager-fp32", "suregrad-fp32"] if hopeless else ["eager"]
    )
    assert ours["gradient_error"] > 1e-4


def test_a_step_with_wrong_gradients_is_status_1(tiny_step, monkeypatch):
    def wrongly_fused(model, **options):
        model.model.norm.weight.register_hook(torch.neg)
        return model

    monkeypatch.setattr("suregrad.cli.bench.fuse", wrongly_fused)
    assert main([*tiny_step, "step-full-fp32", "--peers", "eager"]) == 1


def test_a_step_without_a_peer_is_refused(capsys, tiny_step):
    assert main([*tiny_step, "step-full-fp32", "--peers", "chunked"]) == 2
    assert "eager, compile, onednn" in capsys.readouterr().err


def test_a_time_waits_for_the_card_that_was_named(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: waits.append(device))
    measure.seconds(lambda: None, torch.device("cuda:1"))
    assert waits == [torch.device("cuda:1")] * 2


def test_the_lstm_has_a_mean_for_each_dtype(capsys, monkeypatch):
    """Where torch is very slow in bfloat16, one mean would hide a float32 that is behind."""
    speedups = {"float32": (0.5, 2), "bfloat16": (10, 40)}
    results = [
        lstm.Result((2, 1, 4, 4), dtype, 1, each, 0) for dtype, x in speedups.items() for each in x
    ]
    monkeypatch.setattr(lstm, "run", lambda *settings: results)
    assert main(["bench", "lstm"]) == 0
    means = re.findall(r"geometric mean in (\w+) (\S+)", capsys.readouterr().out)
    assert means == [("float32", "1.00x"), ("bfloat16", "20.00x")]


def test_the_lstm_is_checked_against_float64(monkeypatch):
    monkeypatch.setattr(lstm, "SHAPES", [(3, 2, 8, 16)])
    monkeypatch.setattr(lstm, "_LEAST_SECONDS", 0)
    single, half = lstm.run(1, torch.device("cpu"), "native")
    assert 0 < single.error < 2e-5 < half.error < 2e-2
