"""A parameter that does not learn is named, with the reason, once."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import suregrad
from setups import Apply, Setup, adamw, causal_lm, classifier, language, mlp, only_error, with_lora


def test_reentrant_checkpointing_behind_a_frozen_embedding():
    model = nn.Sequential(
        nn.Embedding(9, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 5)
    )

    def step():
        return model[2](checkpoint(model[1], model[0](torch.arange(4)), use_reentrant=True)).sum()

    with pytest.warns(UserWarning, match="None of the inputs"):
        finding = only_error(Setup(model, step, adamw(model)), "no_gradient")
    assert finding.parameters == ["1.weight", "1.bias"]
    assert "use_reentrant=False" in finding.fix


def test_a_parameter_without_elements_has_nothing_to_learn():
    model = mlp()
    model.device_marker = nn.Parameter(torch.empty(0))
    assert suregrad.diagnose(*classifier(model)).findings == []


def language_step(model, **labels):
    ids = torch.arange(3, 9)[None]
    return Setup(model, lambda: model(ids, **{"labels": ids, **labels}).loss, None)


def test_an_adapter_that_was_loaded_for_inference():
    finding = only_error(language_step(with_lora(causal_lm(), inference_mode=True)), "no_gradient")
    assert "is_trainable=True" in finding.fix


def test_a_model_that_was_given_no_labels_returns_no_loss():
    assert "labels" in only_error(language_step(causal_lm(), labels=None), "no_gradient").fix


def test_a_detach():
    finding = only_error(classifier(mlp(Apply(lambda x: x.detach()))), "no_gradient")
    assert (finding.parameters, finding.module) == (["0.weight", "0.bias"], "1")


def test_a_loss_that_is_cut_off_altogether():
    model, step, optimizer = classifier(mlp())
    finding = only_error(Setup(model, torch.no_grad()(step), optimizer), "no_gradient")
    assert len(finding.parameters) == 4


def test_a_factor_of_zero_is_found_although_weight_decay_moves_the_weights():
    model = mlp(Apply(lambda x: x * 0 + 1))
    finding = only_error(
        classifier(model, optimizer=adamw(model, weight_decay=0.5)), "zero_gradient"
    )
    assert (finding.parameters, finding.module) == (["0.weight", "0.bias"], "1")


def test_lora_with_both_matrices_at_zero():
    model = with_lora(causal_lm())
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data.zero_()
    report = suregrad.diagnose(*language(model))
    assert {finding.kind for finding in report.errors} == {"zero_gradient"}
    assert sum(len(finding.parameters) for finding in report.errors) == 16


def test_a_parameter_beside_the_model_with_a_gradient_of_zeros():
    model, step, optimizer = classifier(mlp())
    offset = nn.Parameter(torch.tensor(1.0))
    optimizer.add_param_group({"params": [offset]})
    only_error(Setup(model, lambda: step() + 0 * offset, optimizer), "zero_gradient")


@pytest.mark.parametrize("cut", [lambda x: x.detach(), lambda x: x.data])
def test_an_argmax_nearby_does_not_make_a_cut_layer_an_idle_expert(cut):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 5)])

        def forward(self, x):
            logits = self.layers[1](cut(self.layers[0](x)))
            self.predictions = logits.argmax(-1)
            return logits

    finding = only_error(classifier(Stack()), "no_gradient")
    assert finding.parameters == ["layers.0.weight", "layers.0.bias"]


def test_one_detach_is_one_finding():
    body, head = mlp(), nn.Linear(5, 5)
    model, x = nn.Sequential(body, head), torch.randn(6, 8)
    setup = Setup(model, lambda: head(body(x).detach()).sum(), adamw(model))
    assert len(only_error(setup, "no_gradient").parameters) == 4


def test_a_gradient_that_dies_in_the_last_step_is_listed():
    factors = iter([1.0, 0.0])
    report = suregrad.diagnose(*classifier(mlp(Apply(lambda x: x * next(factors)))))
    assert [text for text in report.unchecked if "0.weight" in text and "become zero" in text]


def test_a_layer_replaced_after_the_optimizer_was_built():
    setup = classifier(mlp())
    setup.model[2] = nn.Linear(16, 5)
    assert only_error(setup, "not_in_optimizer").parameters == ["2.weight", "2.bias"]


def test_layers_kept_in_a_plain_list():
    hidden = [nn.Linear(16, 16)]
    finding = only_error(classifier(mlp(Apply(lambda x: hidden[0](x)))), "not_in_optimizer")
    assert finding.module == "1"
    assert "ModuleList" in finding.fix


def test_a_parameter_of_the_loss_that_no_optimizer_holds_is_a_warning():
    model, step, optimizer = classifier(mlp())
    temperature = nn.Parameter(torch.tensor(1.0))
    report = suregrad.diagnose(model, lambda: step() * temperature, optimizer)
    assert [(x.kind, x.severity) for x in report.findings] == [("not_in_optimizer", "warning")]


@pytest.mark.parametrize("copies_back", [True, False])
def test_master_weights_whose_first_updates_are_too_small_to_show(copies_back):
    model, loss, _ = classifier(mlp().bfloat16())
    masters = {x: x.detach().float().requires_grad_() for x in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), lr=1e-7)

    def step():
        loss().backward()
        for parameter, master in masters.items():
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for parameter, master in masters.items() if copies_back else ():
            parameter.data.copy_(master.data)

    report = suregrad.diagnose(model, step, optimizer)
    assert [x.kind for x in report.findings] == ([] if copies_back else ["not_in_optimizer"])


def test_norm_weights_that_bfloat16_cannot_move_are_a_warning():
    report = suregrad.diagnose(*language(causal_lm().bfloat16(), lr=1e-3))
    assert report.ok
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("update_lost", "warning")
    assert len(finding.parameters) == 5
    assert all("norm" in name for name in finding.parameters)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_that_moves_only_the_weights_close_to_zero_is_a_warning(dtype):
    model = nn.Linear(64, 64, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, 0.5)
    nn.init.constant_(model.weight[:2], 1e-6)
    inputs = torch.ones(64, dtype=dtype)
    report = suregrad.diagnose(
        model, lambda: model(inputs).sum(), torch.optim.SGD(model.parameters(), 1e-6)
    )
    assert report.ok
    expected = [("update_lost", ["weight"])] if dtype == torch.bfloat16 else []
    assert [(x.kind, x.parameters) for x in report.findings] == expected
    assert all("only about 3.2% of their elements" in x.message for x in report.findings)


def test_a_layer_left_out_of_the_optimizer_is_to_be_added():
    model = mlp()
    setup = classifier(model, optimizer=adamw(model[0]))
    assert only_error(setup, "not_in_optimizer").fix.startswith("Add them to a group")


def test_updates_that_are_all_lost_are_an_error():
    model = mlp().bfloat16()
    setup = classifier(model, optimizer=torch.optim.SGD(model.parameters(), 1e-9))
    assert len(only_error(setup, "update_lost").parameters) == 4


def test_gradients_cleared_before_the_step():
    model, loss, optimizer = classifier(mlp())

    def step():
        loss().backward()
        optimizer.zero_grad()
        optimizer.step()

    assert "cleared" in only_error(Setup(model, step, optimizer), "update_lost").message
