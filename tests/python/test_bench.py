"""`suregrad bench`, on shapes too small to time."""

import json

import pytest
import torch

from suregrad.bench import contenders
from suregrad.cli import main

TINY = ["bench", "--tokens", "40", "--hidden", "16", "--vocab", "300", "--repeats", "1"]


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
