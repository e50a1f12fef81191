"""A NaN or a fault is traced to the operation, module and phase where it began."""

import torch
from torch import nn

import faults
from setups import (
    Apply,
    Setup,
    adamw,
    causal_lm,
    classifier,
    language,
    mlp,
    only_error,
)


def test_a_fault_in_backward_has_the_module_of_its_forward():
    setup = language(causal_lm())
    with faults.Breaking("aten.silu_backward.default", faults.FAULTS["times 1.5"]):
        finding = only_error(setup, "wrong_result")
    assert (finding.module, finding.phase) == ("model.layers.1.mlp.act_fn", "backward")
    assert "1.5 times" in finding.message
    assert "lm_head.weight" not in finding.parameters


def test_a_nan_in_backward_alone():
    finding = only_error(classifier(mlp(Apply(lambda x: (x * (x > 0)).abs().sqrt()))), "non_finite")
    assert (finding.module, finding.phase) == ("1", "backward")
    assert finding.parameters == ["0.weight", "0.bias"]


def test_a_nan_in_the_loaded_weights():
    model = mlp()
    model[2].bias.data[1] = torch.nan
    assert "2.bias" in only_error(classifier(model), "non_finite").message


def test_a_nan_in_an_unused_row_is_not_blamed_on_the_optimizer():
    model, tokens = nn.Embedding(10, 5), torch.arange(5)
    model.weight.data[9] = torch.nan
    finding = only_error(Setup(model, lambda: model(tokens).sum(), adamw(model)), "non_finite")
    assert "weight held it already" in finding.message
