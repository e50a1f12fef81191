"""token_logprobs and top_logprobs against float64."""

import math

import pytest
import torch

import oracle
import suregrad
from hard_inputs import HARD_INPUTS, confident
from support import DTYPES, assert_close, check, in_float64, random_problem
from suregrad.losses.soft.functional import statistics_of_ids


def check_logprobs(runner, input, weight, ids, **options):
    operands = {"input": input, "linear_weight": weight, "ids": ids}
    return check(runner, suregrad.token_logprobs, oracle.token_logprobs, **operands, **options)


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("budget", [None, 1 << 19], ids=["kept", "partly kept"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ids_that_repeat_and_are_ignored(main_runner, dtype, budget, softcap):
    input, weight, _ = random_problem((4, 20), 24, 2903, dtype)
    ids = torch.randint(2903, (4, 20, 6)).masked_fill(torch.rand(4, 20, 6) < 0.2, -100)
    ids[..., 1], ids[..., 2] = ids[..., 0], (input.float() @ weight.float().T).argmax(-1)
    ids[..., 3], ids[1, 5:] = ids[..., 2], -100
    with torch.no_grad():
        input[1, 5:] = math.nan
    bias = torch.randn(2903).to(dtype).requires_grad_()
    options = {"softcap": softcap, "memory_budget": budget, "logit_scale": torch.randn(4, 1)}
    upstream = 64 * torch.randn(ids.shape).masked_fill(ids < 0, math.nan)
    check_logprobs(
        main_runner, input, weight, ids.int(), linear_bias=bias, upstream=upstream, **options
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", HARD_INPUTS)
def test_hard_inputs_meet_the_targets(long_runner, make, dtype):
    input, weight, target = make(dtype)
    scale = 2.0**14 if make is confident else 1.0
    upstream = torch.full((len(target), 1), scale)
    check_logprobs(long_runner, input, weight, target[:, None], upstream=upstream)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_top_k_distillation_whose_terms_nearly_cancel(main_runner, dtype):
    """The coefficients are close to the probabilities, which they are subtracted from."""
    input, weight, _ = random_problem(64, 24, 600, dtype, spread=6.0)
    shares, ids = (input.double() @ weight.double().T).softmax(-1).topk(40)
    upstream = -1024 * shares.detach() * (1 + 0.2 * torch.randn(64, 40))
    check_logprobs(main_runner, input, weight, ids, upstream=upstream.float())


@pytest.mark.parametrize("k", [1, 64, 1500])
@pytest.mark.parametrize("options", [{}, {"softcap": 6.0, "logit_scale": -1.5}], ids=["", "capped"])
def test_the_top_k_are_sorted_and_differentiable(main_runner, k, options):
    input, weight, _ = random_problem((2, 20), 24, 1500)
    logprobs, ids = main_runner.call(suregrad.top_logprobs, input, weight, k, **options)
    exact = in_float64(input), in_float64(weight)
    everything = oracle.logits_of(*exact, **options).log_softmax(-1)
    assert_close(logprobs, everything.topk(k).values, 2e-5)
    assert (logprobs.diff() <= 0).all()
    assert (ids.sort().values.diff() > 0).all()
    upstream = torch.randn(ids.shape)
    expected = torch.autograd.grad(everything.gather(-1, ids), exact, upstream.double())
    found = torch.autograd.grad(logprobs, (input, weight), upstream)
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours, right, 2e-5)


def test_the_top_k_reach_into_masked_entries_and_survive_nan(main_runner):
    input, weight, _ = random_problem(4, 8, 50)
    bias = torch.zeros(50).index_fill(0, torch.arange(47), -math.inf)
    input = input.detach().index_fill(0, torch.tensor([2]), math.nan)
    logprobs, ids = main_runner.call(suregrad.top_logprobs, input, weight, 5, linear_bias=bias)
    assert ids[0, :3].sort().values.tolist() == [47, 48, 49]
    assert logprobs[0, 3:].tolist() == [-math.inf] * 2
    assert logprobs[2].isnan().all()
    assert (ids.sort().values.diff() > 0).all()


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_other_statistics_of_a_row(main_runner, softcap):
    input, weight, target = random_problem(40, 24, 900)
    given = map(main_runner.move, (input, weight, target[:, None]))
    found = statistics_of_ids(*given, softcap=softcap, backend=main_runner.backend)
    exact = in_float64(input), in_float64(weight)
    z = oracle.logits_of(*exact, softcap=softcap)
    p = z.softmax(-1)
    entropy, upstream = -(p * p.log()).sum(-1), torch.randn(40)
    assert_close(found.entropy, entropy, 2e-5)
    assert_close(found.mean_logit, z.mean(-1), 2e-5, floor=1.0)
    assert_close(found.log_sum_squares, (p * p).sum(-1).log(), 2e-5)
    ours = torch.autograd.grad(found.entropy.cpu(), (input, weight), upstream)
    for gradient, right in zip(
        ours, torch.autograd.grad(entropy, exact, upstream.double()), strict=True
    ):
        assert_close(gradient, right, 2e-5)


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (3,)])
def test_empty_and_unbatched_shapes(main_runner, shape):
    input, weight, _ = random_problem(shape[:-1], 8, 30)
    check_logprobs(main_runner, input, weight, torch.randint(30, shape))


@pytest.mark.parametrize(
    ("function", "last", "error", "message"),
    [
        (
            "token_logprobs",
            torch.tensor([[1, 2], [3, 30]]),
            IndexError,
            r"ids\[1, 1\] is 30.*0 to 29",
        ),
        ("token_logprobs", torch.tensor([[1, -1], [3, 4]]), IndexError, r"ids\[0, 1\] is -1"),
        ("token_logprobs", torch.tensor([1, 2]), ValueError, r"ids\[\.\.\., None\]"),
        ("token_logprobs", torch.ones(2, 2), TypeError, r"ids.long\(\)"),
        ("top_logprobs", 0, ValueError, "k is 0"),
        ("top_logprobs", 2.5, ValueError, "k is 2.5"),
        ("top_logprobs", 31, ValueError, "k is 31, but the vocabulary has 30"),
    ],
)
def test_bad_arguments_are_named(function, last, error, message):
    with pytest.raises(error, match=message):
        getattr(suregrad, function)(*random_problem(2, 8, 30)[:2], last)
