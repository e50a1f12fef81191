"""What the findings about a script say: their severity, their place, and what excuses them."""

import copy
import io
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from setups import Apply, Setup, adamw, classifier, mlp, only_error

VOCAB = 50


class Mixer(nn.Module):
    """Adds to each position the mean of those that `allowed` lets it see."""

    def __init__(self, allowed):
        super().__init__()
        self.weights, self.out = allowed / allowed.sum(-1, keepdim=True), nn.Linear(8, 8)

    def forward(self, x):
        length = x.shape[1]
        return x + self.out(self.weights[:length, :length] @ x)


def language_model(allowed):
    return nn.Sequential(nn.Embedding(VOCAB, 8), Mixer(allowed), nn.Linear(8, VOCAB))


def causal(ahead=0):
    return torch.ones(12, 12).tril(ahead)


def by_cross_entropy(model, logits_at, labels):
    return F.cross_entropy(model[2](logits_at).transpose(1, 2), labels)


def by_gather(model, hidden, labels):
    return -model[2](hidden).log_softmax(-1).gather(-1, labels[..., None]).mean()


def by_live_rows(model, hidden, labels):
    live = torch.arange(labels.shape[1]).expand_as(labels) > 0
    return F.cross_entropy(model[2](hidden[live]), labels[live])


def by_our_loss(model, hidden, labels):
    return suregrad.linear_cross_entropy(hidden, model[2].weight, labels, linear_bias=model[2].bias)


LOSSES = [by_cross_entropy, by_gather, by_live_rows, by_our_loss]


def scored(model, loss, rows=slice(0, -1), labels=slice(1, None)):
    ids = torch.randperm(VOCAB)[:36].view(3, 12)
    return Setup(model, lambda: loss(model, model[1](model[0](ids))[:, rows], ids[:, labels]), None)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_mask_that_lets_one_token_too_many_through(loss):
    finding = only_error(scored(language_model(causal(1)), loss), "information_leak", steps=1)
    assert finding.module == "1"
    assert "self.weights[:length, :length] @ x" in finding.source[0]
    assert suregrad.diagnose(*scored(language_model(causal()), loss), steps=1).findings == []


@pytest.mark.parametrize(
    ("rows", "labels", "words"),
    [
        (slice(None), slice(None), "not shifted"),
        (slice(1, None), slice(1, None), "not shifted"),
        (slice(0, -2), slice(2, None), "2 places on"),
        (slice(1, None), slice(0, -1), "the wrong way"),
    ],
)
def test_each_wrong_shift_is_named(rows, labels, words):
    setup = scored(language_model(causal()), by_cross_entropy, rows, labels)
    assert words in only_error(setup, "bad_labels", steps=1).message


@pytest.mark.parametrize("has_end", [False, True])
def test_an_end_token_that_is_missing_is_told_from_one_that_is_masked(has_end):
    model, ids = language_model(causal()), 1 + torch.randperm(VOCAB - 1)[:36].view(3, 12)
    model.config = SimpleNamespace(eos_token_id=0)
    ids[0, 7:], ids[1, 9:], ids[2, 12 - has_end :] = 0, 0, 0

    def step():
        return F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], ignore_index=0)

    (finding,) = suregrad.diagnose(model, step, steps=1).findings
    assert "never scored" in finding.message
    assert ("Append the end token" in finding.fix) != has_end


def test_a_token_whose_embedding_is_zero_is_no_sign_of_a_wrong_shift():
    model = language_model(causal())
    ids = torch.randperm(VOCAB)[:36].view(3, 12)
    model[0].weight.data[ids[:, 5:8]] = 0  # as the pad id's is, which may also stand for unknowns

    def step():
        return by_cross_entropy(model, model[1](model[0](ids))[:, :-1], ids[:, 1:])

    assert suregrad.diagnose(model, step, steps=1).findings == []


def test_a_model_that_shifts_its_own_inputs_needs_no_shifted_labels():
    model = language_model(causal())
    model[0] = nn.Sequential(model[0], Apply(lambda x: F.pad(x, (0, 0, 1, -1))))
    setup = scored(model, by_cross_entropy, slice(None), slice(None))
    assert suregrad.diagnose(*setup, steps=1).findings == []


def test_a_model_that_sees_both_ways_may_reproduce_its_input():
    setup = scored(language_model(torch.ones(12, 12)), by_gather, slice(None), slice(None))
    assert suregrad.diagnose(*setup, steps=1).findings == []


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_forecaster_of_floats(ahead):
    model = nn.Sequential(nn.Linear(3, 8), Mixer(causal(ahead)), nn.Linear(8, 3))
    series = torch.randn(4, 13, 3)
    report = suregrad.diagnose(model, lambda: F.mse_loss(model(series[:, :-1]), series[:, 1:]))
    assert [(x.kind, x.severity) for x in report.findings] == [
        ("information_leak", "warning")
    ] * ahead


@pytest.mark.parametrize(
    ("mixing", "kinds"),
    [
        (lambda x: x.softmax(0), ["information_leak"]),
        (lambda x: (x - x.mean(0)) / x.std(0), []),
        (lambda x: x + 0.3 * x[torch.tensor([1, 2, 3, 4, 5, 0])], []),
    ],
    ids=["softmax over the batch", "batch norm by hand", "mixup"],
)
def test_samples_that_meet_inside_a_classifier(mixing, kinds):
    model = nn.Sequential(nn.Flatten(), mlp(Apply(mixing), nn.Linear(16, 16, bias=False)))
    report = suregrad.diagnose(*classifier(model, (6, 2, 2, 2)), steps=1)
    assert [x.kind for x in report.findings if x.kind != "zero_gradient"] == kinds


def test_probabilities_given_to_kl_div():
    model, x, target = mlp(), torch.randn(6, 8), torch.rand(6, 5).softmax(-1)

    def setup(last):
        return Setup(model, lambda: F.kl_div(last(model(x), -1), target, reduction="sum"), None)

    assert "kl_div" in only_error(setup(torch.softmax), "bad_loss_input").source[0]
    assert suregrad.diagnose(*setup(torch.log_softmax)).findings == []


def test_a_step_may_leave_the_zeroing_to_its_caller(capsys):
    model, loss, optimizer = classifier(mlp())

    def step():
        loss().backward()
        optimizer.step()

    (finding,) = suregrad.preflight(model, step, optimizer).findings
    assert (finding.kind, finding.severity) == ("bad_accumulation", "warning")
    assert "suregrad warning: bad_accumulation" in capsys.readouterr().err


@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaled_loss_with_a_plain_step(unscales):
    (model, loss, optimizer), scaler = classifier(mlp()), torch.amp.GradScaler("cpu", 256.0)

    def step():
        optimizer.zero_grad()
        scaler.scale(loss()).backward()
        if unscales:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    report = suregrad.diagnose(model, step, optimizer)
    assert [x.kind for x in report.findings] == ["bad_accumulation"] * (not unscales)


def test_a_gradient_that_changes_after_backward_with_no_operation():
    model, loss, optimizer = classifier(mlp())

    def step():
        optimizer.zero_grad()
        loss().backward()
        model[2].weight.grad.numpy()[:] *= -1
        optimizer.step()

    assert [x.kind for x in suregrad.diagnose(model, step, optimizer).findings] == [
        "wrong_gradient"
    ]


def test_trying_eval_mode_leaves_no_trace():
    model = mlp(nn.BatchNorm1d(16), Apply(F.dropout))
    before = copy.deepcopy(model.state_dict())
    (finding,) = suregrad.diagnose(*classifier(model)).findings
    assert (finding.kind, finding.module) == ("wrong_mode", "2")
    assert all(module.training for module in model.modules())
    assert all(map(torch.equal, before.values(), model.state_dict().values()))


def test_a_monitored_model_can_be_copied_and_saved_without_the_monitor():
    model, loss, optimizer = classifier(mlp())
    with suregrad.Monitor(model, optimizer), warnings.catch_warnings():
        warnings.simplefilter("error")
        loss().backward()
        optimizer.step()
        torch.save(model, file := io.BytesIO())
        twin = copy.deepcopy(model)
    assert b"suregrad" not in file.getvalue()
    x = torch.randn(2, 8)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(twin(x), model(x))
    assert torch.equal(loaded(x), model(x))
    assert not model._forward_pre_hooks
    assert not any(x._backward_hooks for x in model.parameters())


def test_a_monitor_lets_one_tensor_be_all_the_data():
    model, x = mlp(), torch.randn(6, 8)
    with suregrad.Monitor(model, optimizer := adamw(model)), warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(8):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()


def test_labels_that_are_not_shifted_in_a_model_that_has_time_first():
    recurrent = nn.Sequential(nn.GRU(8, 8), Apply(lambda outputs: outputs[0]))
    model = nn.Sequential(nn.Embedding(VOCAB, 8), recurrent, nn.Linear(8, VOCAB))
    ids = torch.randperm(VOCAB)[:36].view(9, 4)
    setup = Setup(model, lambda: F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()), None)
    assert [x.kind for x in suregrad.diagnose(*setup, steps=1).findings] == ["bad_labels"]


def test_a_misplaced_zero_grad_is_shown_with_its_line():
    model, loss, optimizer = classifier(mlp())

    def step():
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
        optimizer.step()

    assert "zero_grad()" in only_error(Setup(model, step, optimizer), "bad_accumulation").source[0]
