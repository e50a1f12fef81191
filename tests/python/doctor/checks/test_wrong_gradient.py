"""The gradient is held to the loss's slope, whatever made it wrong."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import suregrad
from setups import Apply, Setup, adamw, causal_lm, classifier, language, mlp, only_error, with_lora
from suregrad._core import storage
from suregrad.doctor.checks.bad_loss_input import BadLossInput
from suregrad.doctor.trace.taping import Taping

FIRST_LAYER = ["0.weight", "0.bias"]


class Spoiling(TorchDispatchMode):
    """Changes an operation's result after the doctor has checked it, with no operation."""

    def __init__(self, op, spoil):
        super().__init__()
        self.op, self.spoil = op, spoil

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if str(operation).startswith(self.op):
            self.spoil(storage.numpy_view(result, f"u{result.element_size()}"))
        return result


def negate(bits):
    bits ^= bits.dtype.type(1 << (8 * bits.itemsize - 1))


def swap_rows(bits):
    bits[:] = np.roll(bits, 1, 0)


def spoiled(setup, op, spoil=negate):
    def step():
        with Spoiling(op, spoil):
            setup.step().backward()
        setup.optimizer.step()
        setup.optimizer.zero_grad()

    return setup._replace(step=step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("spoil", [negate, swap_rows])
def test_a_result_spoiled_between_two_operations_of_backward(dtype, spoil):
    setup = spoiled(classifier(mlp().to(dtype)), "aten.tanh_backward", spoil)
    finding = only_error(setup, "wrong_gradient")
    assert finding.module == "0"
    assert set(FIRST_LAYER) >= set(finding.parameters) >= {"0.weight"}


def test_a_result_spoiled_between_two_operations_of_forward():
    finding = only_error(spoiled(classifier(mlp()), "aten.tanh."), "wrong_gradient")
    assert "aten.tanh.default changed before aten.addmm.default read it" in finding.message


@pytest.mark.sweep
@pytest.mark.parametrize("fused", [False, True])
def test_it_is_narrowed_to_the_module(fused):
    model = suregrad.fuse(causal_lm()) if fused else causal_lm()
    finding = only_error(spoiled(language(model), "aten.silu_backward"), "wrong_gradient")
    assert finding.module == "model.layers.1.mlp.gate_proj"
    assert "model.layers.1.mlp.down_proj.weight" not in finding.parameters


def test_one_wrong_gradient_among_many():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 5))
    model[3].bias.register_hook(lambda gradient: gradient.flip(0))
    (finding,) = suregrad.diagnose(*classifier(model)).findings
    assert (finding.kind, finding.parameters) == ("wrong_gradient", ["3.bias"])


def clamping_hook(x):
    x.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return x


def scaled_through_data(x):
    y = x + 0
    y.data.mul_(2)
    return y


@pytest.mark.parametrize(
    ("layer", "line"), [(clamping_hook, "register_hook"), (scaled_through_data, ".data.mul_")]
)
def test_what_may_be_meant_is_a_warning_with_its_line(layer, line):
    (finding,) = suregrad.diagnose(*classifier(mlp(Apply(layer)))).findings
    assert (finding.kind, finding.severity) == ("wrong_gradient", "warning")
    assert finding.parameters == FIRST_LAYER
    assert line in finding.source[0]


def rounded_through_data(x):
    y = x + 0
    y.data.round_()
    return y


def written_in_slices(x):
    y = torch.zeros(6, 16)
    y[:, :8] = x[:, 8:]
    y[:, 8:] += x[:, :8].sin()
    y[0] = 0
    return y


def scaled_without_gradient(x):
    with torch.no_grad():
        size = x.abs().mean()
    return x / size


def through_complex(x):
    return torch.view_as_real(torch.view_as_complex(x.view(6, 8, 2)) * 1j).flatten(1)


def reentrant(function):
    return lambda x: checkpoint(function, x, use_reentrant=True)


SOUND_LAYERS = {
    "rounding through .data": rounded_through_data,
    "straight-through": lambda x: x + (x.round() - x).detach(),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "slices": written_in_slices,
    "no_grad": scaled_without_gradient,
    "detach in a checkpoint": reentrant(lambda x: x / x.detach().abs().mean()),
    "complex": through_complex,
    "sort": lambda x: x.sort(-1)[0].cumsum(-1),
    "inner gradient": torch.func.vmap(torch.func.grad(lambda x: x.sin().sum())),
    "sparse": lambda x: torch.sparse.mm(torch.eye(6).to_sparse(), x),
}


@pytest.mark.parametrize("name", SOUND_LAYERS)
def test_a_sound_layer_is_measured(name):
    report = suregrad.diagnose(*classifier(mlp(Apply(SOUND_LAYERS[name]))), steps=1)
    assert (report.findings, report.verified["gradient slope"]) == ([], 4), str(report)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
        lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
    ],
)
def test_a_gradient_that_is_not_meant_to_be_the_slope_is_listed(layer):
    report = suregrad.diagnose(*classifier(mlp(Apply(layer))), steps=1)
    assert (report.findings, report.verified["gradient slope"]) == ([], 2), str(report)
    assert [x for x in report.unchecked if "0.weight" in x and "meant to give the slope" in x]


def test_the_row_of_padding_is_meant_to_get_no_gradient():
    model = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 5))
    ids = torch.randint(3, (30,))
    report = suregrad.diagnose(model, lambda: F.cross_entropy(model(ids), ids + 1), adamw(model))
    assert (report.findings, report.verified["gradient slope"]) == ([], 3)


def test_weights_that_sit_on_a_kink():
    model, loss, optimizer = classifier(mlp())
    nn.init.zeros_(model[2].bias)
    step = lambda: loss() + sum(x.abs().sum() for x in model.parameters())  # noqa: E731
    assert suregrad.diagnose(model, step, optimizer).findings == []


def test_a_model_whose_gradient_is_mostly_rounding():
    model, step, optimizer = classifier(mlp())
    fitting = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(600):
        fitting.zero_grad()
        step().backward()
        fitting.step()
    assert step() < 1e-4
    assert suregrad.diagnose(model, step, optimizer).findings == []


def test_a_backward_pass_in_two_stages():
    model, x = mlp(), torch.randn(6, 8)

    def step():
        hidden = model[0](x)
        cut = hidden.detach().requires_grad_()
        for rows in cut.split(3):
            model[2](rows.tanh()).square().sum().backward()
        hidden.backward(cut.grad)

    report = suregrad.diagnose(model, step)
    assert (report.findings, report.verified["gradient slope"]) == ([], 4)


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["head", "layers", "chunks"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_own_kernels_are_measured(route, dtype):
    model = with_lora(causal_lm(), target_modules=["q_proj", "up_proj", "lm_head"]).to(dtype)
    setup = language(model if route == "chunks" else suregrad.fuse(model, layers=route == "layers"))
    if route == "chunks":
        inner, tokens = model.base_model.model, torch.randint(90, (2, 12))
        loss = suregrad.LinearCrossEntropyLoss(inner.lm_head, shift=1)
        setup = Setup(model, lambda: loss(inner.model(tokens)[0], tokens), setup.optimizer)
    report = suregrad.diagnose(*setup)
    assert not [x for x in report.findings if x.kind != "update_lost"], str(report)
    assert report.verified["gradient slope"] == report.verified["parameter"] == 10


@pytest.mark.parametrize(
    ("part", "event"), [(Taping, "after_kernel"), (BadLossInput, "before_pass")]
)
def test_a_failure_of_the_doctor_itself_is_listed_and_stops_nothing(part, event, monkeypatch):
    monkeypatch.setattr(part, event, lambda *given: {}["odd"])
    report = suregrad.preflight(*classifier(mlp()))
    assert f"{part.subject}: the doctor itself failed (KeyError: 'odd')" in report.unchecked
