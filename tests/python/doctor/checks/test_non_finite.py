"""A NaN outside the loss's path, and a NaN that comes from a batch without labels."""

import pytest
import torch
from torch import nn

import suregrad
from setups import (
    Setup,
    adamw,
    causal_lm,
    classifier,
    mlp,
    only_error,
    tokens_for,
    weighted_answer_loss,
)


def test_a_nan_in_running_statistics_is_a_warning():
    model = mlp(nn.BatchNorm1d(16))
    model[1].running_var[0] = torch.nan
    report = suregrad.diagnose(*classifier(model))
    assert [(x.severity, x.parameters) for x in report.findings] == [("warning", ["1.running_var"])]


@pytest.mark.parametrize("loss", ["torch", "suregrad", "weighted"])
def test_a_batch_without_labels(loss):
    model = causal_lm()
    tokens, labels = tokens_for(model), torch.full((2, 12), -100)
    step = {
        "torch": lambda: model(tokens, labels=labels).loss,
        "suregrad": lambda: suregrad.cross_entropy(model(tokens).logits.mT, labels),
        "weighted": lambda: weighted_answer_loss(model(tokens).logits, labels, torch.ones(2, 12)),
    }[loss]
    only_error(Setup(model, step, adamw(model)), "no_labels")
