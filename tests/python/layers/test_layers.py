"""The layers' kernels under autograd: against float64, beside torch's own, and in the doctor."""

import pytest
import torch
from torch.nn import functional as F

from support import assert_close, at_an_odd_address
from suregrad._core import torch_private
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments
from suregrad.layers import attention, operators, rotary
from suregrad.layers.linear import ACTIVATIONS, Projection, linear, mlp
from suregrad.layers.norm import Norm

N, D, H = 150, 72, 200
MASK = (torch.arange(130)[:, None] - torch.arange(130)).abs() > 20
MASK = torch.zeros(130, 130).masked_fill(MASK, -torch.inf)


def projection(tensors, lora):
    return Projection(*tensors[: 4 if lora else 2], *[None] * (0 if lora else 2), 0.5)


def shapes_of(inputs, outputs, lora):
    return [(outputs, inputs), (outputs,), (8, inputs), (outputs, 8)][: 4 if lora else 2]


def linear_case(lora):
    return (
        [(3, N // 3, D), *shapes_of(D, H, lora)],
        lambda x, *rest: linear(x, projection(rest, lora), None),
        lambda x, *rest: projection(rest, lora).formula(x),
    )


def mlp_case(activation, gated, lora):
    def layers(rest):
        step = 4 if lora else 2
        return [projection(rest[at:], lora) for at in range(0, len(rest), step)]

    def formula(x, *rest):
        down, up, *gate = layers(rest)
        hidden = ACTIVATIONS[activation]((gate[0] if gate else up).formula(x))
        return down.formula(hidden * up.formula(x) if gate else hidden)

    shapes = [(N, D), *shapes_of(H, D, lora), *shapes_of(D, H, lora) * (1 + gated)]
    return shapes, lambda x, *rest: mlp(x, activation, layers(rest), None), formula


def rotary_case(interleaved):
    angles = torch.linspace(0, 40, 30 * 12).view(30, 12).bfloat16()
    cos, sin = angles.cos(), angles.sin()
    return (
        [(2, 3, 30, 20)],
        lambda x: rotary.rotate(x, cos, sin, interleaved, x.dtype),
        lambda x: rotary.formula(x, cos.to(x.dtype), sin.to(x.dtype), interleaved),
    )


def attention_case(mask):
    def stock(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        given = None if mask is None else mask.to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=mask is None, scale=2.0)

    return (
        [(2, 4, 130, 24), (2, 2, 130, 24), (2, 2, 130, 24)],
        lambda *x: attention.attention(operators.Attention(*x, mask, 2.0, mask is None)),
        stock,
    )


RMS = Norm(1e-6, 1.0, False)
# The shapes of the inputs, our layer, and the same in torch.
CASES = {
    "linear": linear_case(False),
    "lora": linear_case(True),
    "gated with lora": mlp_case("silu", True, True),
    "plain with lora": mlp_case("gelu", False, True),
    **{name: mlp_case(name, True, False) for name in ACTIVATIONS if name != "relu"},
    "relu": mlp_case("relu", False, False),
    "rms": (
        [(N, D), (D,)],
        lambda x, w: RMS.apply(x, w, None, x.dtype),
        lambda x, w: RMS.formula(x, w, None),
    ),
    "layer norm": (
        [(N, D), (D,), (D,)],
        lambda x, w, b: Norm(1e-5, 0.0, True).apply(x, w, b, x.dtype),
        lambda x, w, b: F.layer_norm(x, (D,), w, b),
    ),
    "rotary": rotary_case(False),
    "interleaved": rotary_case(True),
    "causal": attention_case(None),
    "masked": attention_case(MASK),
}


def inputs_of(name, dtype=torch.float32):
    first, *others = CASES[name][0]
    return [
        torch.randn(first).to(dtype),
        *(torch.randn(x).mul(x[-1] ** -0.5).to(dtype) for x in others),
    ]


def outcome(function, inputs, trained=None):
    inputs = [x.detach().requires_grad_(trained in (None, n)) for n, x in enumerate(inputs)]
    result = function(*inputs)
    upstream = torch.arange(result.numel()).view(result.shape).sin().bfloat16().to(result.dtype)
    return [result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], upstream)]


def error(found, exact):
    return float((found.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_is_as_accurate_as_torch(name, dtype, native_runner):
    """Two sums of the same terms differ by chance, so a quarter more error is the same."""
    _, ours, stock = CASES[name]
    inputs = inputs_of(name, dtype)
    exact = outcome(stock, [x.double() for x in inputs])
    for mine, theirs, right in zip(
        outcome(ours, inputs), outcome(stock, inputs), exact, strict=True
    ):
        assert mine.dtype == dtype
        assert error(mine, right) <= max(1.25 * error(theirs, right), 2e-7)


@pytest.mark.parametrize("name", CASES)
def test_any_threads_and_any_trained_inputs_give_the_same_bits(name):
    ours, inputs = CASES[name][1], inputs_of(name)
    torch.set_num_threads(1)
    result, *gradients = outcome(ours, inputs)
    torch.set_num_threads(3)
    for trained, expected in enumerate(gradients):
        found = outcome(ours, [at_an_odd_address(x) for x in inputs], trained)
        assert torch.equal(found[0], result)
        assert torch.equal(found[1], expected)


@pytest.mark.parametrize("name", ["linear", "gated with lora", "layer norm", "rotary", "masked"])
def test_second_derivatives(name):
    def penalty(function):
        def run(*inputs):
            squares = function(*inputs).square().sum()
            return torch.autograd.grad(squares, inputs[0], create_graph=True)[0]

        return run

    _, ours, stock = CASES[name]
    inputs = inputs_of(name)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = outcome(penalty(stock), [x.double() for x in inputs])
    for mine, right in zip(outcome(penalty(ours), inputs), exact, strict=True):
        assert_close(mine, right, 2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("causal", [False, True])
def test_attention_so_long_that_it_is_done_in_rounds(causal):
    def ours(*x):
        return attention.attention(operators.Attention(*x, None, 0.03, causal))

    def stock(*x):
        return F.scaled_dot_product_attention(*x, is_causal=causal, scale=0.03)

    inputs = [torch.randn(1, 1, 1100, 1000) for _ in range(3)]
    torch.set_num_threads(1)
    alone = outcome(ours, inputs)
    for mine, right in zip(alone, outcome(stock, [x.double() for x in inputs]), strict=True):
        assert_close(mine, right, 2e-5)
    torch.set_num_threads(3)
    assert all(map(torch.equal, alone, outcome(ours, inputs)))


def test_a_weight_whose_storage_was_freed_is_refused():
    weight = torch.randn(4, 4)
    result = linear(x := torch.randn(3, 4, requires_grad=True), Projection(weight), None)
    weight.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        torch.autograd.grad(result.sum(), x)


class Checking(torch_private.DispatchMode):
    """Gives each of our operators' results to the doctor, as it is and spoilt in three ways."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if operation.namespace == "suregrad":
            self.seen.add(operation)
            results = list(result) if isinstance(result, tuple) else [result]

            def verdict(results):
                return Checker().begin(operation, Arguments(arguments, {}))(tuple(results))

            healthy = verdict(results)
            assert (healthy.unverifiable, healthy.mismatch) == ("", None), operation
            for place, each in enumerate(results):
                for factor in (-1, 0, 2) if each.numel() else ():
                    spoilt = [*results[:place], each * factor, *results[place + 1 :]]
                    assert verdict(spoilt).mismatch, (operation, place, factor)
        return result


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
@pytest.mark.parametrize("name", CASES)
def test_the_doctor_has_a_formula(name, dtype):
    inputs = inputs_of(name, dtype)
    with Checking() as checking:
        outcome(CASES[name][1], inputs)
    assert checking.seen
