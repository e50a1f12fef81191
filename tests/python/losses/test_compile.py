"""torch.compile and torch.library.opcheck."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import suregrad
from support import assert_close, random_problem

BACKENDS = ["native", "portable"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_loss(input, weight, target, token_weight, backend):
    options = {"backend": backend, "softcap": 20.0}
    loss = suregrad.linear_cross_entropy
    losses = loss(input, weight.detach(), target, reduction="none", shift=1, **options)
    stats = suregrad.token_stats(input, weight, target, **options)
    return (
        loss(input, weight, target, token_weight=token_weight, label_smoothing=0.1, **options)
        + 2 * loss(input, weight, target, divisor=50, z_loss=0.01, memory_budget=130_000, **options)
        + (losses * token_weight).mean()
        + (stats.logprob + 0.5 * stats.entropy).mean()
        + MODULES[backend]((input @ weight.T).transpose(1, 2), target)
    )


def every_soft_loss(input, weight, target, token_weight, backend):
    options = {"backend": backend, "softcap": 20.0, "logit_scale": token_weight + 0.5}
    teacher, ids = (input.flip(0), weight * 2), torch.stack([target, target.flip(1)], -1)
    shares = (input @ weight.T).flip(0).softmax(-1)
    divergence = suregrad.linear_divergence
    return (
        divergence(input, weight, *teacher, temperature=2.0, mask=target >= 0, **options)
        + divergence(input, weight, *teacher, kind="jsd", memory_budget=1 << 17, **options)
        + suregrad.linear_cross_entropy(input, weight, shares, shift=1, **options)
        + suregrad.linear_cross_entropy(input, weight, target, **options)
        + suregrad.token_logprobs(input, weight, ids, **options).mean()
        + suregrad.top_logprobs(input, weight, 3, **options).logprobs.mean()
    )


MODULES = {backend: suregrad.CrossEntropyLoss(backend=backend) for backend in BACKENDS}


def assert_same_as_eager(compiled, function, input, weight, *others, tolerance=1e-5):
    results = [each(input, weight, *others) for each in (compiled, function)]
    assert_close(*results, tolerance)
    gradients = [torch.autograd.grad(3 * result, (input, weight)) for result in results]
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    ("backend", "compiler", "function"),
    [
        ("native", "inductor", every_loss),
        ("portable", "aot_eager", every_loss),
        ("native", "aot_eager", every_soft_loss),
        pytest.param("portable", "inductor", every_soft_loss, marks=pytest.mark.sweep),
    ],
)
def test_a_full_graph_gives_eager_results(backend, compiler, function):
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    for ignored in (0, 30):
        input, weight, target = random_problem((2, 60), 8, 400)
        target[:, :ignored] = -100
        assert_same_as_eager(compiled, function, input, weight, target, torch.rand(2, 60), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_changing_lengths_and_divisors_do_not_recompile_each_time(backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    def loss(input, weight, target, divisor):
        return suregrad.linear_cross_entropy(
            input, weight, target, divisor=divisor, backend=backend
        )

    compiled = torch.compile(loss, fullgraph=True, backend=counting)
    for tokens in range(20, 32):
        assert_same_as_eager(compiled, loss, *random_problem(tokens, 8, 30), tokens + 1)
    assert len(graphs) <= 2


def test_autocast_inside_compiled_code():
    def loss(input, weight, target):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return suregrad.linear_cross_entropy(input, weight, target)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    problem = random_problem(40, 8, 30)
    assert_same_as_eager(compiled, loss, *problem)
    assert compiled(*problem) != suregrad.linear_cross_entropy(*problem)


def test_compiled_code_still_checks_labels():
    compiled = torch.compile(suregrad.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    input, weight, target = random_problem(10, 8, 30)
    compiled(input, weight, target)
    target[4] = 30
    with pytest.raises(IndexError, match=r"target\[4\] is 30"):
        compiled(input, weight, target)
    with pytest.warns(suregrad.NoLabelsWarning):
        assert compiled(input, weight, torch.full((10,), -100)) == 0


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "suregrad":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("function", "names"),
    [
        (every_loss, "loss token_stats gradients"),
        (every_soft_loss, "loss gradients soft soft_gradients"),
    ],
)
def test_opcheck(backend, function, names):
    input, weight, target = random_problem((2, 60), 8, 400)
    target[:, :7] = -100
    with Recorder() as recorder:
        function(input, weight, target, torch.rand(2, 60), backend).backward()
    assert {operator.name() for operator, _ in recorder.calls} == {
        f"suregrad::{x}" for x in names.split()
    }
    for operator, arguments in recorder.calls:
        # The gradients' operators refuse to be differentiated.
        differentiable = not operator.name().endswith("gradients")
        leaves = [
            x.detach().requires_grad_(x.requires_grad and differentiable)
            if isinstance(x, torch.Tensor)
            else x
            for x in arguments
        ]
        assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}
        if hasattr(torch.Tag, "cudagraph_unsafe"):  # its saved plan is a tensor on the CPU
            assert torch.Tag.cudagraph_unsafe in operator.tags
