"""`suregrad bench`, on shapes too small to time."""

import json

import pytest
import torch

from suregrad.bench import contenders, measure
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
