"""Parts that sound training leaves untrained are warnings. Their faulty twins stay errors."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import suregrad
from setups import SIZES, Apply, Setup, adamw, classifier, mlp, tokens_for
from ways_in import found_by, run_source, verdicts

# `suregrad run` collects garbage at every step, which takes long in a process of many tests.
WAYS = ["diagnose", pytest.param("run", marks=pytest.mark.sweep), "monitor"]
TRACED = WAYS[:2]


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.compute(self, x)


def ranking(case):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 1))
    better, worse = torch.randn(2, 1, 8)

    def step():
        if case == "one batch":
            first, second = model(torch.cat([better, worse]))
        else:
            first, second = model(better), model(better if case == "no difference" else worse)
        return -F.logsigmoid(first - second).mean()

    return Setup(model, step, adamw(model))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["one batch", "two calls", "no difference"])
def test_a_bias_that_cancels_in_a_ranking_loss(way, case):
    severity = "error" if case == "no difference" else "warning"
    repeated_batch = {("suspect_setup", "warning")}  # which this set-up does have
    assert set(found_by(way, ranking, case)) - repeated_batch == {("zero_gradient", severity)}


def test_a_bias_that_is_multiplied_by_zero_does_not_cancel():
    model = Net(lambda m, x: F.linear(x, m.out.weight, 0 * m.out.bias), out=nn.Linear(8, 5))
    assert verdicts(suregrad.diagnose(*classifier(model))) == [("zero_gradient", "error")]


def bert(case):
    encoder = transformers.BertModel(transformers.BertConfig(**{**SIZES, "num_hidden_layers": 1}))
    forwards = {
        "dropped": lambda m, x: m.head(m.bert(x).last_hidden_state),
        "never called": lambda m, x: m.head(m.bert.encoder(m.bert.embeddings(x))[0]),
    }
    model = Net(forwards[case], bert=encoder, head=nn.Linear(32, 5))
    tokens = tokens_for(model)
    return Setup(model, lambda: model(tokens).square().mean(), adamw(model))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["dropped", pytest.param("never called", marks=pytest.mark.sweep)])
def test_the_pooler_of_bert(way, case):
    assert found_by(way, bert, case) == [("no_gradient", "warning")]


FORWARDS = {
    "last output dropped": lambda m, x: (m.out(m.first(x)), m.extra(x))[0],
    "middle output dropped": lambda m, x: m.out((h := m.first(x), m.extra(h))[0]),
    "never called": lambda m, x: m.out(m.first(x)),
    "through data": lambda m, x: m.out(m.first(x)) + m.extra(x).data.mean(),
    "through item": lambda m, x: m.out(m.first(x)) + m.extra(x).mean().item(),
    "through a list": lambda m, x: m.out(m.first(x)) + sum(m.extra(x)[0].tolist()),
    "through integers": lambda m, x: m.out(m.first(x)) + m.extra(x).long().sum(),
}


def with_extra_layer(case):
    parts = {"first": nn.Linear(8, 8), "extra": nn.Linear(8, 8), "out": nn.Linear(8, 5)}
    return classifier(Net(FORWARDS[case], **parts))


@pytest.mark.parametrize("case", FORWARDS)
@pytest.mark.sweep
def test_only_a_last_output_that_nothing_reads_may_be_dropped(case):
    severity = "warning" if case == "last output dropped" else "error"
    assert found_by("diagnose", with_extra_layer, case) == [("no_gradient", severity)]


def stacked(is_template):
    layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    layers = nn.Sequential(*(copy.deepcopy(layer) for _ in range(2)))
    kept = layer if is_template else nn.LayerNorm(8)
    parts = {"kept": kept, "layers": layers, "out": nn.Linear(8, 5)}
    return classifier(Net(lambda m, x: m.out(m.layers(x)), **parts))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("is_template", "severity"), [(True, "warning"), (False, "error")])
def test_a_template_beside_its_copies(way, is_template, severity):
    assert found_by(way, stacked, is_template) == [("no_gradient", severity)]


def perceptual(place):
    maker, features = nn.Linear(8, 8), mlp()
    x, target = torch.randn(6, 8), torch.randn(6, 8)
    parts = {"features": features} if place == "submodule" else {}

    def distance(made):
        return F.mse_loss(features(made), features(target))

    if place == "beside":
        return Setup(maker, lambda: distance(maker(x)), adamw(maker))
    model = Net(lambda m, x: distance(m.maker(x)), maker=maker, **parts)
    return Setup(model, lambda: model(x), adamw(maker))


@pytest.mark.parametrize("way", TRACED)
@pytest.mark.parametrize("place", ["submodule", "hidden", "beside"])
def test_a_perceptual_network_in_no_optimizer(way, place):
    assert found_by(way, perceptual, place) == [("not_in_optimizer", "warning")]


def probe(case):
    between = Apply(lambda x: x.detach() if case == "detached" else x)
    model = nn.Sequential(mlp(), between, nn.Linear(5, 5))
    trained = {"head left out": model[0], "backbone replaced": model}.get(case, model[2])
    setup = classifier(model, optimizer=adamw(trained))
    if case == "backbone replaced":
        model[0] = mlp()
    return setup


@pytest.mark.parametrize("way", TRACED)
@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ("attached", ("not_in_optimizer", "warning")),
        ("detached", ("no_gradient", "warning")),
        ("head left out", ("not_in_optimizer", "error")),
        ("backbone replaced", ("not_in_optimizer", "error")),
    ],
)
def test_a_probed_backbone_in_no_optimizer(way, case, verdict):
    assert found_by(way, probe, case) == [verdict]


def test_first_layers_kept_in_a_plain_list():
    hidden = [nn.Linear(8, 8)]
    model = nn.Sequential(Apply(lambda x: hidden[0](x)), nn.Linear(8, 5))
    assert verdicts(suregrad.diagnose(*classifier(model))) == [("not_in_optimizer", "error")]


@pytest.mark.parametrize(
    ("case", "severity"), [("updates", "warning"), ("returns", "warning"), ("forgets", "error")]
)
def test_a_step_of_torch_func(case, severity):
    model, x = mlp(), torch.randn(6, 8)

    def loss_of(weights):
        return torch.func.functional_call(model, weights, (x,)).square().mean()

    def step():
        weights = {name: each.detach() for name, each in model.named_parameters()}
        gradients, loss = torch.func.grad_and_value(loss_of)(weights)
        for name in () if case == "forgets" else weights:
            weights[name].sub_(0.1 * gradients[name])
        return loss if case == "returns" else None

    assert verdicts(suregrad.diagnose(model, step, adamw(model))) == [("no_gradient", severity)]


@pytest.mark.sweep
@pytest.mark.parametrize("loop", ["while True", "for _ in range(3)"])
def test_a_script_of_torch_func(loop):
    script = f"""
    import torch
    model, x = torch.nn.Linear(8, 5), torch.randn(6, 8)
    weights = {{name: each.detach() for name, each in model.named_parameters()}}
    loss_of = lambda weights: torch.func.functional_call(model, weights, (x,)).square().mean()
    {loop}:
        gradients = torch.func.grad(loss_of)(weights)
        weights = {{name: weights[name] - 0.1 * gradients[name] for name in weights}}
    """
    assert run_source(script).ok
