"""A user can always learn what `fuse` did, and it touches nothing but its own model."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import suregrad
from fusing import LABELS, TOKENS, Plain, V, flat_loss, fused_copy
from setups import causal_lm, tokens_for, with_lora
from support import run_python

pytestmark = pytest.mark.filterwarnings("error::suregrad.NotFusedWarning")


def train(model, loss_of, steps=2, parameters=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def hidden_of(model):
    return model.embed(TOKENS)


def round_the_head(model):
    return flat_loss(hidden_of(model) @ model.output.weight.T)


def test_the_report():
    assert str(suregrad.fusion_report(Plain())) == "The model is not fused."
    model = fused_copy(Plain(), strict=False)
    assert suregrad.fusion_report(model) == suregrad.FusionReport(head="output")
    train(model, lambda m: flat_loss(z := m(TOKENS)) + z.logsumexp(-1).mean(), steps=3)
    with pytest.warns(suregrad.LogitsMaterializedWarning):
        model(TOKENS).cumsum(1)
    with torch.no_grad():
        model(TOKENS).numpy()
    report = suregrad.fusion_report(model)
    assert (report.head, report.calls, report.built) == ("output", 3, ["cumsum", "numpy"])
    assert all(word in str(report) for word in ("output", "3 times", "cumsum"))
    assert suregrad.fusion_report(copy.deepcopy(model)).calls == 0
    assert suregrad.fusion_report(suregrad.unfuse(model)).head is None


def test_the_report_of_a_wrapper():
    model = with_lora(suregrad.fuse(causal_lm()), target_modules=["lm_head"])
    train(model, lambda m: m(tokens := tokens_for(m), labels=tokens).loss)
    report = suregrad.fusion_report(model)
    assert (report.head, report.calls) == ("base_model.model.lm_head", 2)


ROUTES = {
    "function": lambda m: suregrad.linear_cross_entropy(hidden_of(m), m.output.weight, LABELS),
    "statistics": lambda m: suregrad.token_stats(hidden_of(m), m.output.weight, LABELS)[0].sum(),
    "top": lambda m: suregrad.top_logprobs(hidden_of(m), m.output.weight, 2)[0].sum(),
    "module": lambda m: suregrad.LinearCrossEntropyLoss(m.output)(hidden_of(m), LABELS),
    "chunked": lambda m: suregrad.ChunkedLoss(m.output, lambda z, y: z.sum())(hidden_of(m), LABELS),
}


@pytest.mark.parametrize("route", ROUTES)
def test_any_route_to_our_kernels_counts(route):
    model = fused_copy(Plain())
    train(model, ROUTES[route])
    assert suregrad.fusion_report(model).calls == 2


def in_a_reentrant_checkpoint(model):
    return flat_loss(checkpoint(model.output, hidden_of(model), use_reentrant=True))


@pytest.mark.parametrize(
    ("loss_of", "cause"),
    [(round_the_head, "multiplies by the head's weight"), (in_a_reentrant_checkpoint, "reentrant")],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_that_goes_round_us_says_so_once(loss_of, cause, frozen):
    model = Plain()
    model.output.requires_grad_(not frozen)
    with pytest.warns(suregrad.NotFusedWarning, match=cause) as caught:
        train(fused_copy(model, strict=False), loss_of, steps=3)
    assert [x.filename for x in caught if x.category is suregrad.NotFusedWarning] == [__file__]
    with pytest.raises(RuntimeError, match="strict=True"):
        train(fused_copy(model), loss_of)


def test_a_later_step_that_goes_round_us_says_so():
    model = fused_copy(Plain(), strict=False)
    losses = iter([lambda m: flat_loss(m(TOKENS)), round_the_head])
    with pytest.warns(suregrad.NotFusedWarning):
        train(model, lambda m: next(losses)(m))


def test_steps_that_are_not_its_own_give_no_warning():
    teacher, student = fused_copy(Plain()), Plain()
    train(student, round_the_head)
    train(teacher, lambda m: hidden_of(m).square().sum())  # the head has no part in this loss
    first, second = (torch.optim.SGD(x.parameters(), 0.1) for x in (teacher.embed, teacher.output))
    for _ in range(2):
        flat_loss(teacher(TOKENS)).backward()
        first.step()
        second.step()


def test_a_head_that_is_replaced_by_one_that_cannot_be_fused():
    model = fused_copy(Plain(), strict=False)
    model.output = nn.Identity()
    with pytest.warns(suregrad.NotFusedWarning, match="replaced"):
        train(model, lambda m: m(TOKENS).sum())
    assert "replaced" in suregrad.fusion_report(model).skipped["output"]


@pytest.mark.parametrize("place", [0, 1])
def test_a_module_of_another_model_is_not_fused(place):
    student, teacher = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, V)) for _ in range(2))
    suregrad.fuse(student, head=student[1])
    student[place] = teacher[place]
    assert [type(each) for each in teacher] == [nn.Linear, nn.Linear]
    assert type(teacher(torch.ones(4, 8))) is torch.Tensor
    assert bool(suregrad.fusion_report(student).skipped) == (place == 1)


def test_unfusing_one_model_leaves_another_fused():
    first, second = fused_copy(Plain()), fused_copy(Plain())
    suregrad.unfuse(first)
    with pytest.raises(RuntimeError, match="strict=True"):
        train(second, round_the_head)


HOOKS = """
import torch, suregrad
from torch.nn.modules import module
from torch.optim import optimizer

def hooks():
    found = {**vars(module), **vars(optimizer)}
    return {k: len(v) for k, v in found.items() if k.startswith("_global") and k.endswith("hooks")}

before, layer = hooks(), torch.nn.Linear(4, 9)
attributes = dict(vars(layer))
suregrad.fuse(layer, head="")
assert hooks() != before
layer(torch.ones(3, 4)).logsumexp(-1).sum().backward()
torch.optim.SGD(layer.parameters()).step()
suregrad.unfuse(layer)
assert hooks() == before, hooks()
assert vars(layer) == attributes and type(layer) is torch.nn.Linear
"""


@pytest.mark.sweep
def test_unfuse_leaves_no_hook_behind():
    run_python("-c", HOOKS)
