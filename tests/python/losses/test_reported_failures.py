"""Inputs on which other fused losses were reported to be silently wrong."""

import math
import mmap
import sys

import pytest
import torch
from torch.nn import functional as F

import suregrad
from support import DTYPES, assert_close, check_loss, random_problem


@pytest.mark.parametrize("trained", [True, False])
def test_unreduced_losses_take_a_weight_for_each_token(runner, trained):
    input, weight, target = random_problem(4, 8, 20)
    weight.requires_grad_(trained)
    check_loss(runner, input, weight, target, reduction="none", upstream=torch.arange(4.0))


def test_a_bfloat16_weight_gradient_keeps_growing_over_many_chunks(runner):
    row, weight, label = random_problem(1, 32, 500, torch.bfloat16)
    _, one = check_loss(runner, row, weight, label, reduction="sum")
    input, target = row.detach().repeat(1024, 1), label.repeat(1024)
    least = runner.least_budget(input, weight, target)
    _, many = check_loss(runner, input, weight, target, reduction="sum", memory_budget=least)
    assert_close(many["linear_weight"], 1024 * one["linear_weight"].double(), 0.004)


def test_a_confident_bfloat16_token_has_opposite_logit_gradients(runner):
    logits = torch.tensor([[math.log(999), 0.0]], dtype=torch.bfloat16, requires_grad=True)
    identity = torch.eye(2, dtype=torch.bfloat16)
    _, gradients = check_loss(runner, logits, identity, torch.tensor([0]))
    assert_close(gradients["input"], torch.tensor([[-0.001, 0.001]]), 0.004)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_probabilities_are_not_dropped(runner, dtype):
    input = torch.randn(64, 16).add(1).to(dtype)
    weight = torch.zeros(8192, 16, dtype=dtype, requires_grad=True)
    _, gradients = check_loss(runner, input, weight, torch.zeros(64, dtype=torch.int64))
    expected = (input.double().mean(0) / 8192).expand(8191, 16)
    assert_close(
        gradients["linear_weight"][1:], expected, 2e-5 if dtype == torch.float32 else 0.004
    )


def test_micro_batches_with_a_divisor_add_up_to_one_batch(runner):
    input, weight, target = random_problem((2, 8), 16, 50)
    target[0, 1:] = target[1, 7:] = -100
    whole, gradients = check_loss(runner, input, weight, target)
    parts = [runner.loss(input[part], weight, target[part], divisor=8) for part in range(2)]
    for part in parts:
        part.backward()
    assert_close(sum(parts), whole, 1e-6)
    assert_close(input.grad, gradients["input"], 1e-6)
    assert_close(weight.grad, gradients["linear_weight"], 1e-6)


@pytest.mark.parametrize("trained", [True, False])
def test_no_live_label_gives_zeros_and_a_warning(runner, trained):
    input, weight, _ = random_problem(6, 8, 20)
    bias = torch.zeros(20, requires_grad=trained)
    weight.requires_grad_(trained)
    with pytest.warns(suregrad.NoLabelsWarning, match="Every label is ignored"):
        loss = runner.loss(input, weight, torch.full((6,), -100), linear_bias=bias)
    loss.backward()
    assert loss.item() == 0
    for tensor in (input, weight, bias) if trained else (input,):
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


def far_apart(tensor):
    """A copy whose last row starts past element 2^32, in memory that is mapped but not touched."""
    rows, columns = tensor.shape
    stride = 2**32 // (rows - 1) + 1
    size = (rows * stride + columns) * tensor.element_size()
    no_reserve = 0x4000 if sys.platform == "linux" else 0
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve)
    view = torch.frombuffer(pages, dtype=tensor.dtype).as_strided(tensor.shape, (stride, 1))
    return view.copy_(tensor.detach()).requires_grad_()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows commits all of an anonymous mapping")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_offsets_past_32_bits(runner, dtype):
    input, weight, target = random_problem(40, 16, 200, dtype)
    compact_loss, compact = check_loss(runner, input, weight, target)
    loss, gradients = check_loss(runner, far_apart(input), far_apart(weight), target)
    assert torch.equal(loss, compact_loss)
    assert all(torch.equal(gradients[name], compact[name]) for name in compact)


@pytest.mark.parametrize("vocab", [1, 127, 129, 50_257])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding_of_the_vocabulary_adds_no_mass(runner, vocab, dtype):
    input, weight = torch.randn(3, 8).to(dtype), torch.zeros(vocab, 8, dtype=dtype)
    loss = runner.loss(input, weight, torch.full((3,), vocab - 1))
    assert loss.item() == pytest.approx(math.log(vocab), rel=1e-6, abs=0)


@pytest.mark.parametrize("label", [20, -1])
def test_a_label_out_of_range_is_named(runner, label):
    input, weight, target = random_problem((4, 18), 8, 20)
    target[3, 17] = label
    with pytest.raises(IndexError, match=rf"target\[3, 17\] is {label}, .* 20 entries"):
        runner.loss(input, weight, target)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[::2], id="sliced"),
        pytest.param(lambda x: x[:10].t().contiguous().t(), id="transposed"),
        pytest.param(lambda x: x[:1].expand(10, *x.shape[1:]), id="expanded"),
    ],
)
@pytest.mark.parametrize("which", range(3), ids=["input", "weight", "target"])
def test_views_give_what_their_copies_give(runner, view, which):
    input, weight, _ = random_problem(20, 12, 20)
    full = [input, weight, torch.randint(10, (20,))]
    arguments = [view(x) if index == which else x[:10] for index, x in enumerate(full)]
    copies = [x.detach().contiguous().requires_grad_(x.requires_grad) for x in arguments]
    loss, expected = runner.loss(*arguments), runner.loss(*copies)
    assert_close(loss, expected, 1e-6)
    found = torch.autograd.grad(loss, arguments[:2])
    for gradient, wanted in zip(found, torch.autograd.grad(expected, copies[:2]), strict=True):
        assert_close(gradient, wanted, 1e-6, floor=1.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("schedule", ["kept", "frozen head", "early"])
def test_a_second_backward_takes_its_own_upstream(runner, dtype, schedule):
    input, weight, target = random_problem(2500, 8, 1000, dtype)
    weight.requires_grad_(schedule != "frozen head")
    budget = 3 << 20 if schedule == "early" else None
    exact = [x.detach().double().requires_grad_() for x in (input, weight)]
    F.cross_entropy(exact[0] @ exact[1].T, target).backward()
    loss = runner.loss(input, weight, target, memory_budget=budget)
    operands = [x for x in (input, weight) if x.requires_grad]
    factors = (2.0, 3.0)
    results = [torch.autograd.grad(loss * k, operands, retain_graph=True) for k in factors]
    for factor, gradients in zip(factors, results, strict=True):
        for gradient, wanted in zip(gradients, exact, strict=False):
            assert_close(gradient, factor * wanted.grad, 2e-5 if dtype == torch.float32 else 0.004)


def test_the_head_trains_behind_frozen_hidden_states(runner):
    input, weight, target = random_problem(50, 16, 300)
    bias = torch.randn(300, requires_grad=True)
    _, gradients = check_loss(runner, input.detach(), weight, target, linear_bias=bias)
    assert set(gradients) == {"linear_weight", "linear_bias"}


@pytest.mark.sweep
def test_a_bfloat16_mean_over_many_chunks_does_not_stall(fast_runner):
    input, weight, target = random_problem(4096, 8, 8000, torch.bfloat16, spread=1.0)
    loss, _ = check_loss(fast_runner, input, weight, target, memory_budget=1 << 20)
    assert loss.item() == pytest.approx(9.5, abs=0.1)


def test_lengths_that_do_not_match_are_refused(runner):
    input, weight, target = random_problem(8, 4, 10)
    with pytest.raises(ValueError, match=r"target has shape \(9,\).*\(8,\)"):
        runner.loss(input, weight, torch.cat([target, target[:1]]))
    with pytest.raises(ValueError, match=r"weight has shape \(9,\).*\(10,\)"):
        runner.loss(input, weight, target, weight=torch.ones(9))
