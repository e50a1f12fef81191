"""`suregrad.LSTM` against a loop in float64, `torch.nn.LSTM` and finite differences."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from support import ALL_RUNNERS, assert_close, at_an_odd_address, in_float64
from suregrad.backends import first_use
from suregrad.recurrent import operators

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.015, torch.float16: 0.002, torch.float64: 1e-11}


@pytest.fixture(params=[each for each in ALL_RUNNERS if each.backend != "gpu"], ids=str)
def runner(request, monkeypatch):
    if request.param.isa:
        monkeypatch.setenv("SUREGRAD_ISA", request.param.isa)
    return request.param


def by_hand(x, h, c, kernel, recurrent_kernel, bias, update):
    """Every step's h and c, from the initial ones on."""
    states = [(h[0], c[0])]
    for step, share in zip(x, update.expand(*x.shape[:2], h.shape[-1]), strict=True):
        h, c = states[-1]
        i, g, f, o = (step @ kernel + h @ recurrent_kernel + bias).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        states.append((torch.lerp(h, o.sigmoid() * c.tanh(), share), c))
    return [torch.stack(each) for each in zip(*states, strict=True)]


def assert_same(found, given, expected, exact, tolerance):
    upstream = [torch.randn(each.shape).to(each) for each in found]
    for mine, right in zip(found, expected, strict=True):
        assert_close(mine, right, tolerance)
    gradients = torch.autograd.grad(found, given, upstream)
    wanted = torch.autograd.grad(expected, exact, [each.cpu().double() for each in upstream])
    for number, (mine, right) in enumerate(zip(gradients, wanted, strict=True)):
        assert_close(mine, right, tolerance, f"gradient {number}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (6, 5, 17, 33), (3, 13, 70, 130)], ids=str)
def test_every_option_against_float64(runner, dtype, training, shape):
    time, batch, inputs, hidden = shape
    options = {"batch_first": True, "zoneout": 0.25, "dropout": 0.5, "backend": runner.backend}
    layer = suregrad.LSTM(inputs, hidden, **options).to(runner.device, dtype).train(training)
    x = runner.move(torch.randn(batch, time, 2 * inputs).to(dtype))[..., ::2].requires_grad_()
    state = [
        runner.move(torch.randn(1, batch, hidden).to(dtype)).requires_grad_() for _ in range(2)
    ]
    lengths = [time, 0, *torch.randint(time + 1, (batch - 2,)).tolist()]
    given = [x, *state, *layer.parameters()]
    exact = [in_float64(each.cpu()).detach().requires_grad_() for each in given]

    torch.manual_seed(1)
    update, kept = torch.tensor(0.75), 1
    if training:
        update = x.new_empty(time, batch, hidden).bernoulli_(0.75)
        kept = F.dropout(torch.ones_like(layer.recurrent_kernel), 0.5).cpu()
    h, c = by_hand(
        exact[0].transpose(0, 1), *exact[1:4], exact[4] * kept, exact[5], update.cpu().double()
    )
    expected = [h[1:].transpose(0, 1), *(each[lengths, range(batch)][None] for each in (h, c))]
    torch.manual_seed(1)
    output, final = layer(x, state, lengths)
    assert output.dtype == dtype
    assert_same([output, *final], given, expected, exact, TOLERANCE[dtype])


@pytest.mark.parametrize("backend", ["reference", "portable"])
def test_gradcheck(backend):
    layer = suregrad.LSTM(3, 2, zoneout=0.3, return_state_sequence=True, backend=backend).double()

    def run(x, h, c, *parameters):
        torch.manual_seed(0)
        named = dict(zip(layer.state_dict(), parameters, strict=True))
        output, state = torch.func.functional_call(layer, named, (x, (h, c)))
        return output, *state

    given = [torch.randn(n, 2, m).double().requires_grad_() for n, m in ((4, 3), (1, 2), (1, 2))]
    assert torch.autograd.gradcheck(run, [*given, *layer.parameters()])
    assert run(*given, *layer.parameters())[2].shape == (1, 4, 2, 2)


def test_it_is_torchs_lstm_through_the_conversions(runner):
    theirs, layer = nn.LSTM(9, 20).double(), suregrad.LSTM(9, 20, backend=runner.backend)
    kernel = layer.to(runner.device).kernel
    layer.from_native_weights(*theirs.parameters())
    assert layer.kernel is kernel
    x = torch.randn(30, 3, 9, requires_grad=True)
    (output, state), (expected, expected_state) = (
        layer(runner.move(x)),
        theirs(wide := in_float64(x)),
    )
    assert_same([output, *state], [x], [expected, *expected_state], [wide], 1e-5)
    again = nn.LSTM(9, 20)
    again.load_state_dict(dict(zip(again.state_dict(), layer.to_native_weights(), strict=True)))
    assert_close(again(x)[0], expected, 1e-5)


def test_all_three_parameters_learn(runner):
    """One short sequence, a linear layer, MSE and Adam, beside the same in float64."""
    layers = suregrad.LSTM(128, 256, batch_first=True, backend=runner.backend), nn.Linear(256, 1)
    model = nn.ModuleList(layers)
    exact, x = copy.deepcopy(model).double(), torch.randn(1, 5, 128)
    exact[0].backend = "reference"
    optimizer, losses = torch.optim.Adam(model.to(runner.device).parameters()), []
    for _ in range(4):
        exact.load_state_dict(model.state_dict())
        for each, given in ((exact, x.double()), (model, runner.move(x))):
            each.zero_grad()
            losses.append((each[1](each[0](given)[0]) - 1).square().mean())
            losses[-1].backward()
        for mine, right in zip(model.parameters(), exact.parameters(), strict=True):
            assert right.grad.any()
            assert_close(mine.grad, right.grad, 1e-5)
        optimizer.step()
    assert losses[-1] < 0.8 * losses[1]


def test_the_stored_form_and_the_initial_values():
    layer = suregrad.LSTM(3, 2, forget_bias=1.5)
    shapes = {name: tuple(x.shape) for name, x in layer.state_dict().items()}
    assert shapes == {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)}
    assert layer.bias.tolist() == [0, 0, 0, 0, 1.5, 1.5, 0, 0]


@pytest.mark.parametrize("stored_in", ["kernel", "recurrent_kernel", "bias"])
def test_a_stored_layer_keeps_its_meaning(runner, stored_in):
    """Each gate is a block of hidden_size columns, in the order i, g, f, o."""
    stored = {"kernel": torch.zeros(3, 8), "recurrent_kernel": torch.zeros(2, 8)}
    stored["bias"] = torch.zeros(8)
    columns = [0.1, 0.2, -0.7, -0.8, 1.3, 1.4, -1.9, -2.0]
    stored[stored_in].view(-1, 8)[0] = torch.tensor(columns)
    layer = suregrad.LSTM(3, 2, backend=runner.backend).to(runner.device)
    layer.load_state_dict(stored)
    x, h0, c0 = (runner.move(torch.tensor([[x]])) for x in ([1.0, 0, 0], [1.0, 0], [0.5, 0.5]))
    _, (h, c) = layer(x, (h0, c0))
    for unit in range(2):
        i, g, f, o = columns[unit::2]
        cell = 0.5 / (1 + math.exp(-f)) + math.tanh(g) / (1 + math.exp(-i))
        assert c[0, 0, unit].item() == pytest.approx(cell, abs=1e-6)
        assert h[0, 0, unit].item() == pytest.approx(math.tanh(cell) / (1 + math.exp(-o)), abs=1e-6)


@pytest.mark.parametrize("num_layers", [1, 2])
def test_torchs_third_argument_does_not_pass_for_batch_first(num_layers):
    with pytest.raises(TypeError, match=f"batch_first is {num_layers}.* num_layers by keyword"):
        suregrad.LSTM(4, 3, num_layers)


@pytest.mark.parametrize("trained", ["input", "kernel", "recurrent_kernel", "bias"])
def test_one_gradient_alone_and_a_second_backward(trained):
    layer, x = suregrad.LSTM(70, 5), torch.randn(4, 3, 70, requires_grad=True)
    tensor = x if trained == "input" else getattr(layer, trained)
    (expected,) = torch.autograd.grad(layer(x)[1][1].sum(), tensor)
    for each in (x, *layer.parameters()):
        each.requires_grad_(each is tensor)
    total = layer(x)[1][1].sum()
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(total, tensor, retain_graph=True)[0], expected)


def test_weights_at_odd_addresses():
    layer, x = suregrad.LSTM(5, 7), torch.randn(4, 3, 5)
    odd = copy.deepcopy(layer)
    for parameter in odd.parameters():
        parameter.data = at_an_odd_address(parameter)
    for each in (layer, odd):
        each(x)[0].square().sum().backward()
    for found, expected in zip(odd.parameters(), layer.parameters(), strict=True):
        assert torch.equal(found.grad, expected.grad)


def test_tensors_whose_memory_does_not_hold_their_values():
    lstm, input = suregrad.LSTM(2, 3), torch.randn(4, 2, 2)
    output = lstm(torch.complex(input, -input).conj().imag)[0]  # a lazily negated view
    assert torch.equal(output, lstm(input)[0])
    torch.cat([input.new_ones(1, 2, 3), output]).sgn().sum().backward()  # zeros without memory
    assert not lstm.kernel.grad.any()


def test_extreme_inputs_nan_and_an_empty_batch(runner):
    layer = suregrad.LSTM(4, 19, backend=runner.backend).to(runner.device)
    x = runner.move(torch.randn(3, 2, 4) * 1e30)
    x[1, 1] = torch.nan
    output = layer(x)[0]
    assert output[:, 0].abs().max() <= 1
    assert output[1:, 1].isnan().all()
    layer(x[:, :0])[0].sum().backward()
    assert not any(each.grad.any() for each in layer.parameters())


def test_autocast_compile_and_the_doctor():
    layer, x = suregrad.LSTM(8, 16, zoneout=0.1).eval(), torch.randn(7, 3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x)[0], copy.deepcopy(layer).bfloat16()(x.bfloat16())[0])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        *(torch.autograd.grad(f(x)[0].sum(), layer.kernel)[0] for f in (layer, compiled))
    )
    for dtype in (torch.float32, torch.bfloat16):
        optimizer = torch.optim.Adam(layer.to(dtype).train().parameters(), 1e-2)
        report = suregrad.preflight(layer, lambda d=dtype: layer(x.to(d))[0].sum(), optimizer)
        assert (report.findings, report.unchecked) == ([], [])


def test_a_backend_with_zero_weight_gradients_is_caught(monkeypatch):
    backend = operators.BACKENDS["native"]
    healthy, layer, x = backend.backward, suregrad.LSTM(4, 4), torch.randn(2, 1, 4)

    def faulty(layer, upstream, saved, gradients):
        healthy(layer, upstream, saved, gradients)
        gradients.recurrent_kernel.zero_()

    layer(x)
    monkeypatch.setattr(backend, "backward", faulty)
    report = suregrad.diagnose(layer, lambda: layer(x)[0].sum())
    assert report.findings[0].op == "suregrad.lstm_gradients.default"
    first_use.forget()
    with pytest.raises(suregrad.BackendError, match='recurrent_kernel" is all zeros'):
        layer(x)


GOOD, STATE = torch.zeros(5, 2, 4), torch.zeros(1, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((GOOD[0],), ValueError, r"must be \[time, batch, 4\]"),
        ((GOOD[..., :3],), ValueError, r"shape \(5, 2, 3\)"),
        ((GOOD[:0],), ValueError, "at least one time step"),
        ((GOOD.double(),), TypeError, "kernel has dtype torch.float32"),
        ((GOOD, STATE), TypeError, "a pair"),
        ((GOOD, (STATE, STATE[0])), ValueError, r"state\[1\] has shape"),
        ((GOOD, None, [5]), ValueError, "lengths has shape"),
        ((GOOD, None, [5, 6]), ValueError, r"lengths\[1\] is 6"),
        ((GOOD, None, torch.tensor([-1, 2])), ValueError, r"lengths\[0\] is -1"),
        ((GOOD, None, [1.5, 2]), TypeError, "whole numbers"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        suregrad.LSTM(4, 3)(*arguments)
