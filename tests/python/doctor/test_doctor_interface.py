"""What callers rely on: the arguments of `diagnose`, its errors, and the report's JSON."""

import json
import math
import pickle
from unittest.mock import ANY

import pytest
import torch

import suregrad
from setups import Apply, classifier, mlp, zero_nll_backward


def test_preflight_raises_with_the_report():
    with zero_nll_backward(), pytest.raises(suregrad.PreflightError, match="nll_loss") as caught:
        suregrad.preflight(*classifier(mlp()))
    report = pickle.loads(pickle.dumps(caught.value)).report
    document = json.loads(report.to_json())
    assert (document["version"], document["ok"]) == (1, False)
    assert document["findings"][0]["op"] == report.findings[0].op
    assert not suregrad.Report().ok


@pytest.mark.parametrize(
    ("step", "error", "text"),
    [
        (lambda: torch.ones(3), TypeError, r"shape \[3\]"),
        (lambda: 1.0, TypeError, "a float"),
        (torch.ones(()), TypeError, "must be a function"),
    ],
)
def test_a_step_of_the_wrong_form(step, error, text):
    with pytest.raises(error, match=text):
        suregrad.diagnose(mlp(), step)


def test_the_json_is_that_of_version_1():
    """Stored reports are read by later releases of other programs: a key may come, but never go."""
    with zero_nll_backward():
        report = suregrad.diagnose(*classifier(mlp().bfloat16()))
    document = json.loads(report.to_json())
    (finding,) = document.pop("findings")
    assert document == {
        "version": 1,
        "ok": False,
        "unchecked": report.unchecked,
        "verified": {"operation": ANY, "custom gradient": 0, "parameter": 4},
        "complete": True,
        "share": 1,
        "detours": [],
    }
    assert finding == {
        "kind": "wrong_result",
        "severity": "error",
        "message": report.findings[0].message,
        "fix": report.findings[0].fix,
        "parameters": ["0.weight", "0.bias", "2.weight", "2.bias"],
        "op": "aten.nll_loss_backward.default",
        "module": None,
        "phase": "backward",
        "inputs": report.findings[0].inputs,
        "source": report.findings[0].source,
        "cures": {"float32": "does not cure it"},
        "reproducer": None,
    }


def test_the_first_line_gives_the_share_that_was_verified():
    @torch.library.custom_op("first_line::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    opaque.register_autograd(lambda ctx, upstream: upstream)
    report = suregrad.diagnose(*classifier(mlp(Apply(opaque))))
    calls = report.verified["operation"]
    assert ["(2 calls)" in line for line in report.unchecked] == [True, True]  # and its Function
    assert report.share == calls / (calls + 4)
    assert f"It verified {math.floor(report.share * 1000) / 10:g}% of" in str(report).split("\n")[0]
    assert "99.9%" in str(suregrad.Report(verified={"operation": 1}, share=0.99999))


def test_what_does_not_apply_keeps_its_key_in_the_json():
    report = suregrad.Report([suregrad.Finding("no_labels", "error", "message", "fix")])
    (finding,) = json.loads(report.to_json())["findings"]
    assert list(finding.values())[4:] == [[], None, None, None, [], [], {}, None]


@pytest.mark.parametrize("detached", [False, True])
def test_a_whole_step_that_clears_its_gradients_must_not_return_its_loss(detached):
    model, forward, optimizer = classifier(mlp())

    def step():
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach() if detached else loss

    with pytest.raises(TypeError, match="Return None instead"):
        suregrad.diagnose(model, step, optimizer)
