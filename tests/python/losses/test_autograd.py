"""Upstream gradients, checkpointing, repeated backward passes, and what is refused."""

import copy
import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import oracle
import suregrad
from support import Runner, assert_close, at_an_odd_address, check_loss, in_float64, random_problem

EVERY_OPTION = {
    "label_smoothing": 0.1,
    "shift": 1,
    "logit_scale": 0.7,
    "softcap": 3.0,
    "z_loss": 0.01,
}
# A head that is frozen, one whose logits are kept, and one whose logits do not fit.
SCHEDULES = [(False, None), (True, None), (True, 200_000)]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("trained", [True, False])
def test_gradcheck(backend, reduction, trained):
    input, weight, target = random_problem((2, 4), 3, 5, torch.float64)
    target[0, 2] = -100
    bias = torch.randn(5, dtype=torch.float64, requires_grad=trained)
    options = {"weight": torch.rand(5), "token_weight": torch.rand(2, 4), **EVERY_OPTION}

    def loss(input, weight, bias):
        return suregrad.linear_cross_entropy(
            input, weight, target, linear_bias=bias, reduction=reduction, backend=backend, **options
        )

    assert torch.autograd.gradcheck(
        loss, (input, weight.requires_grad_(trained), bias), nondet_tol=1e-14
    )


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("budget", [None, 200_000])
def test_every_combination_of_requires_grad(runner, needs, budget):
    input, weight, target = random_problem(300, 8, 400)
    operands = [
        x.detach().requires_grad_(need)
        for x, need in zip((input, weight, torch.randn(400)), needs, strict=True)
    ]
    loss, gradients = check_loss(
        runner, *operands[:2], target, linear_bias=operands[2], memory_budget=budget
    )
    assert loss.requires_grad == any(needs)
    assert len(gradients) == sum(needs)


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
@pytest.mark.parametrize(
    "upstream",
    [
        torch.tensor(0.0),
        torch.tensor(-65536.0),
        torch.tensor(-2.0).expand(300),
        torch.arange(600.0)[::2],
    ],
    ids=["zero", "loss scale", "stride 0", "stride 2"],
)
def test_any_upstream_gradient(runner, trained, budget, upstream):
    input, weight, target = random_problem(300, 8, 400)
    reduction = "none" if upstream.ndim else "mean"
    weight.requires_grad_(trained)
    check_loss(
        runner, input, weight, target, upstream=upstream, reduction=reduction, memory_budget=budget
    )


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_positions_harms_nothing(runner, trained, budget, reduction):
    input, weight, target = random_problem(300, 8, 400)
    token_weight, upstream = torch.rand(300), torch.randn(300)
    with torch.no_grad():
        target[::3] = -100
        input[::3] = token_weight[::3] = upstream[::3] = math.nan
    options = {"token_weight": token_weight, "reduction": reduction, "memory_budget": budget}
    upstream = upstream if reduction == "none" else None
    _, gradients = check_loss(
        runner, input, weight.requires_grad_(trained), target, upstream=upstream, **options
    )
    assert not gradients["input"][::3].any()


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(runner, trained, budget, reentrant):
    input, weight, target = random_problem(300, 8, 400)
    weight.requires_grad_(trained)
    _, expected = check_loss(runner, input, weight, target, upstream=torch.tensor(5.0))

    def loss(input):
        return runner.loss(input * 1, weight, target, memory_budget=budget)

    result = checkpoint(loss, input, use_reentrant=reentrant)
    (2 * result).backward(retain_graph=True)
    (3 * result).backward()
    assert_close(input.grad, expected["input"], 1e-6)
    if trained:
        assert_close(weight.grad, expected["linear_weight"], 1e-6)


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
def test_changing_grad_between_two_backward_passes_does_not_reach_the_second(
    runner, trained, budget
):
    input, weight, target = random_problem(300, 8, 400)
    loss = runner.loss(input, weight.requires_grad_(trained), target, memory_budget=budget)
    loss.backward(retain_graph=True)
    first = input.grad.clone()
    input.grad.zero_()
    loss.backward()
    assert_close(input.grad, first, 1e-6)


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
def test_a_sum_over_nothing_divided_by_its_count_gives_zeros(runner, trained, budget):
    input, weight, _ = random_problem(300, 8, 400)
    target, upstream = torch.full((300,), -100), torch.tensor(math.inf)
    weight.requires_grad_(trained)
    _, gradients = check_loss(
        runner, input, weight, target, upstream=upstream, reduction="sum", memory_budget=budget
    )
    assert not any(gradient.any() for gradient in gradients.values())


def test_a_vectorised_jacobian_through_a_frozen_head():
    input, weight, target = (x.detach() for x in random_problem(5, 4, 9))
    found, expected = (
        torch.autograd.functional.jacobian(
            lambda x, loss=loss: loss(x, weight.to(x.dtype), target, reduction="none"),
            given,
            vectorize=True,
        )
        for loss, given in (
            (suregrad.linear_cross_entropy, input),
            (oracle.linear_cross_entropy, input.double()),
        )
    )
    assert_close(found, expected, 2e-5)


def test_a_tied_weight_gets_both_of_its_gradients(runner):
    _, weight, target = random_problem(50, 8, 30)
    exact = in_float64(weight)
    runner.loss(weight[target.flip(0)], weight, target).backward()
    oracle.linear_cross_entropy(exact[target.flip(0)], exact, target).backward()
    assert_close(weight.grad, exact.grad, 2e-5)


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
def test_inputs_are_never_written(runner, trained, budget):
    input, weight, target = random_problem((3, 100), 8, 400)
    target[0, :5] = -100
    options = {
        "linear_bias": torch.randn(400),
        "weight": torch.rand(400),
        "token_weight": torch.rand(3, 100),
    }
    tensors = [input, weight.requires_grad_(trained), target, *options.values()]
    before = copy.deepcopy(tensors)
    check_loss(runner, input, weight, target, memory_budget=budget, **options, **EVERY_OPTION)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operands_at_odd_addresses(backend, dtype):
    vectors = torch.randn(50).to(dtype).requires_grad_(), torch.rand(50)
    *operands, bias, classes = map(at_an_odd_address, (*random_problem(40, 8, 50, dtype), *vectors))
    check_loss(Runner(backend), *operands, linear_bias=bias, weight=classes)


def test_the_loss_can_be_changed_in_place(runner):
    input, weight, target = random_problem(20, 8, 30)
    _, expected = check_loss(runner, input, weight, target, upstream=torch.tensor(0.25))
    loss = runner.loss(input, weight, target)
    loss /= 4
    assert_close(torch.autograd.grad(loss, input)[0], expected["input"], 1e-6)


def test_labels_changed_after_forward_do_not_change_the_gradient(runner):
    input, weight, target = random_problem(20, 8, 30)
    _, expected = check_loss(runner, input, weight, target)
    loss = runner.loss(input, weight, target)
    target.zero_()
    assert_close(torch.autograd.grad(loss, input)[0], expected["input"], 1e-6)


def test_a_weight_changed_after_forward_is_refused():
    input, weight, target = random_problem(20, 8, 30)
    loss = suregrad.linear_cross_entropy(input, weight, target)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("trained", "budget"), SCHEDULES)
def test_double_backward_is_refused(runner, trained, budget):
    input, weight, target = random_problem(300, 8, 400)
    _, expected = check_loss(runner, input, weight.requires_grad_(trained), target)
    loss = runner.loss(input, weight, target, memory_budget=budget)
    (gradient,) = torch.autograd.grad(loss, input, create_graph=True)
    assert_close(gradient, expected["input"], 1e-6)
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(gradient.square().sum() + input.sum(), input)


def test_forward_mode_is_refused():
    input, weight, target = (x.detach() for x in random_problem(20, 8, 30))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        suregrad.linear_cross_entropy(forward_ad.make_dual(input, input), weight, target)
    loss = suregrad.linear_cross_entropy(input.clone().requires_grad_(), weight, target)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="upstream gradient"):
        loss.backward(forward_ad.make_dual(torch.ones(()), torch.ones(())))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(
            lambda x: suregrad.linear_cross_entropy(x, weight, target), (input,), (input,)
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_shared_options_mean_what_they_do_in_torch(runner, reduction):
    input, weight, target = random_problem(50, 8, 30)
    options = {
        "weight": torch.rand(30),
        "label_smoothing": 0.2,
        "ignore_index": int(target[0]),
        "reduction": reduction,
    }
    expected = F.cross_entropy(F.linear(input, weight), target, **options)
    assert_close(runner.loss(input, weight, target, **options), expected, 1e-5)
