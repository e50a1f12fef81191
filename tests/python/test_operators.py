"""`torch.library.opcheck` passes for our operators. losses/test_compile.py has the small losses."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import suregrad
from support import random_problem
from suregrad._core import memory
from suregrad.layers import attention, operators, rotary
from suregrad.layers.linear import Projection, mlp
from suregrad.layers.norm import Norm

DIFFERENTIABLE = {"suregrad::lstm", "suregrad::loss", "suregrad::token_stats", "suregrad::soft"}


class Recorder(TorchDispatchMode):
    """Keeps the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "suregrad":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


def recorded(step):
    step()  # the first-use checks make calls of their own
    with Recorder() as recorder:
        step()
    return recorder.calls


@pytest.fixture
def poisoned_memory():
    """torch then fills what `empty` returns with NaN, or with an integer's largest value."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def as_leaves(operator, arguments):
    differentiable = operator.name() in DIFFERENTIABLE
    return tree_map_only(
        torch.Tensor,
        lambda x: x.detach().requires_grad_(x.requires_grad and differentiable),
        arguments,
    )


def opcheck(calls):
    for operator, arguments in calls.items():
        results = torch.library.opcheck(operator, as_leaves(operator, arguments))
        assert set(results.values()) == {"SUCCESS"}
    return {operator.name().removeprefix("suregrad::") for operator in calls}


def lstm_calls(backend, dtype=torch.float32):
    lstm = suregrad.LSTM(5, 19, batch_first=True, zoneout=0.2, backend=backend).to(dtype)
    shapes = (3, 4, 5), (1, 3, 19), (1, 3, 19)
    input, *state = (torch.randn(x, dtype=dtype, requires_grad=True) for x in shapes)

    def step():
        output, (_, c) = lstm(input, state)
        (output.sum() + c.sum()).backward()

    return recorded(step)


@pytest.mark.parametrize(
    "backend",
    ["native", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("reference", "portable"))],
)
def test_the_lstm(backend):
    assert opcheck(lstm_calls(backend)) == {"lstm", "lstm_gradients"}


@pytest.mark.parametrize("backend", ["native", "reference", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_lstm_writes_all_of_its_saved_state(backend, dtype, monkeypatch):
    operator, new_empty = torch.ops.suregrad.lstm.default, torch.Tensor.new_empty
    arguments = lstm_calls(backend, dtype)[operator]

    def outputs_over(value):
        def filled(*arguments, **options):
            return new_empty(*arguments, **options).fill_(value)

        monkeypatch.setattr(torch.Tensor, "new_empty", filled)
        return operator(*arguments)

    assert all(map(torch.equal, outputs_over(1), outputs_over(2)))


@pytest.mark.sweep
@pytest.mark.usefixtures("poisoned_memory")
def test_the_layers():
    def trained(*shape):
        return torch.randn(shape, requires_grad=True)

    x, cos, sin = trained(2, 3, 9, 6), torch.randn(9, 4), torch.randn(9, 4)
    layers = [Projection(trained(*shape), trained(shape[0])) for shape in ((6, 7), (7, 6), (7, 6))]

    def step():
        normed = Norm(1e-5, 0.0, True).apply(x, trained(6), trained(6), x.dtype)
        turned = rotary.rotate(normed, cos, sin, False, x.dtype)
        mixed = attention.attention(operators.Attention(turned, x, normed, None, 0.5, True))
        mlp(mixed, "silu", layers, None).sum().backward()

    every = {x.name for x in vars(operators).values() if isinstance(x, operators.Operator)}
    assert opcheck(recorded(step)) == every


@pytest.mark.parametrize("function", [suregrad.token_stats, suregrad.token_logprobs])
def test_large_saved_state_holds_nothing_of_earlier_calls(function):
    input, weight, target = random_problem(300, 2, 30_001)
    target[40:] = -100
    labels = target if function is suregrad.token_stats else target[:, None]
    ((operator, arguments),) = recorded(lambda: function(input, weight, labels)).items()

    def outputs_over(value):
        memory.release_spares()
        memory.scratch(2 * memory.LARGE_BYTES, torch.uint8, input.device).fill_(value)
        return operator(*arguments)

    first, second = outputs_over(1), outputs_over(2)
    assert max(x.nbytes for x in first) > memory.LARGE_BYTES
    assert all(map(torch.equal, first, second))


def test_clearing_remembers_what_lies_beyond_a_smaller_buffer():
    def new(extra):
        return memory.scratch(memory.LARGE_BYTES + extra, torch.uint8, torch.device("cpu"))

    memory.release_spares()
    new(100).fill_(1)
    for extra in (0, 100):
        buffer = new(extra)
        buffer[:10] = 1
        memory.clear_unused(buffer, len(buffer) - 10)
        assert buffer.count_nonzero() == 10
        del buffer


def rounded(tensor):
    """As a hook that compresses activations would leave them."""
    return tensor.bfloat16().to(tensor.dtype) if tensor.ndim == 3 else tensor


def test_backward_takes_activations_that_a_hook_has_rounded():
    input, weight, target = random_problem((4, 5), 8, 30)
    lstm = suregrad.LSTM(8, 8)

    def gradients():
        hidden = lstm(input * 2)[0] * 2
        stats = suregrad.token_stats(hidden, weight, target)
        top = suregrad.top_logprobs(hidden, weight, 2)
        return torch.autograd.grad(stats.logprob.sum() + top.logprobs.sum(), (weight, lstm.kernel))

    exact = gradients()
    with torch.autograd.graph.saved_tensors_hooks(rounded, lambda x: x):
        for found, expected in zip(gradients(), exact, strict=True):
            assert 0 < (found - expected).norm() < 0.02 * expected.norm()
