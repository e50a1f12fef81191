"""Bad input gets an error that names it, and odd but valid input gets the right answer."""

import math

import numpy as np
import pytest
import torch

import suregrad
from support import assert_close, check_loss, random_problem


def grad(tensor):
    return tensor.requires_grad_()


BAD_ARGUMENTS = [
    ({"input": [[1.0]]}, TypeError, "input must be a tensor"),
    ({"input": torch.ones(6, 4, dtype=torch.int64)}, TypeError, "input has dtype torch.int64"),
    (
        {"input": torch.ones(6, 5)},
        ValueError,
        r"input has shape \(6, 5\) and linear_weight \(10, 4\)",
    ),
    ({"input": torch.tensor(1.0)}, ValueError, r"input has shape \(\)"),
    ({"input": torch.ones(6, 4).to_sparse()}, TypeError, "input is sparse"),
    ({"input": torch.ones(6, 4, device="meta")}, ValueError, "input is on the meta device"),
    (
        {"linear_weight": torch.ones(10, 4, device="meta")},
        ValueError,
        "linear_weight is on the meta",
    ),
    ({"linear_weight": torch.ones(0)}, ValueError, "ZeRO-3"),
    (
        {"linear_weight": torch.ones(10, 4).bfloat16()},
        TypeError,
        "linear_weight has dtype torch.bfloat16",
    ),
    ({"linear_bias": torch.ones(10).double()}, TypeError, "linear_bias has dtype torch.float64"),
    ({"linear_bias": torch.ones(1)}, ValueError, r"linear_bias has shape \(1,\)"),
    ({"target": torch.zeros(6)}, TypeError, "target has dtype torch.float32"),
    ({"target": torch.zeros(6, dtype=torch.bool)}, TypeError, "target has dtype torch.bool"),
    ({"target": torch.zeros(6, 11)}, TypeError, "class probabilities"),
    ({"target": torch.zeros(6, 1, dtype=torch.int64)}, ValueError, r"target has shape \(6, 1\)"),
    ({"target": torch.full((6,), 156, dtype=torch.uint8)}, IndexError, r"target\[0\] is 156"),
    ({"target": torch.tensor([0, 0, 0, 77, 0, 0]), "shift": 2}, IndexError, r"target\[3\] is 77"),
    ({"weight": torch.ones(10, dtype=torch.int64)}, TypeError, "weight has dtype"),
    ({"weight": grad(torch.ones(10))}, NotImplementedError, "weight requires grad"),
    ({"token_weight": torch.ones(5)}, ValueError, r"token_weight has shape \(5,\)"),
    ({"token_weight": grad(torch.ones(6))}, NotImplementedError, "token_weight requires grad"),
    (
        {"token_weight": torch.tensor([1, 1, -2.0, 1, 1, 1])},
        ValueError,
        r"token_weight\[2\] is -2.0.*divisor",
    ),
    ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
    ({"divisor": 2, "reduction": "sum"}, ValueError, "divisor replaces"),
    ({"divisor": torch.ones(2)}, ValueError, r"divisor has shape \(2,\)"),
    ({"divisor": math.nan}, ValueError, "divisor is nan"),
    ({"divisor": "8"}, ValueError, "divisor is '8'"),
    ({"divisor": grad(torch.tensor(2.0))}, NotImplementedError, "divisor requires grad"),
    ({"label_smoothing": 1.1}, ValueError, "label_smoothing is 1.1"),
    ({"label_smoothing": math.nan}, ValueError, "label_smoothing is nan"),
    ({"shift": -1}, ValueError, "shift is -1"),
    ({"shift": 0.5}, ValueError, "shift is 0.5"),
    ({"ignore_index": 2**70}, ValueError, "ignore_index is"),
    ({"logit_scale": math.inf}, ValueError, "logit_scale is inf"),
    ({"logit_scale": grad(torch.tensor(2.0))}, NotImplementedError, "logit_scale requires grad"),
    ({"softcap": -30}, ValueError, "softcap is -30"),
    ({"softcap": 1e38}, ValueError, "softcap is 1e.38"),
    ({"token_weight": torch.full((6,), 1e308, dtype=torch.float64)}, ValueError, "sum to infinity"),
    ({"z_loss": -1}, ValueError, "z_loss is -1"),
    ({"memory_budget": "1G"}, ValueError, "memory_budget is '1G'"),
    ({"memory_budget": -5}, ValueError, "least that would do"),
    ({"backend": "fast"}, ValueError, "backend is 'fast'"),
    ({"backend": "gpu"}, suregrad.BackendError, "NVIDIA or AMD|needs torch 2.10"),
]


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize(
    ("change", "error", "words"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS]
)
def test_bad_arguments_are_named(backend, change, error, words):
    input, weight, target = random_problem(6, 4, 10)
    arguments = {"input": input, "linear_weight": weight, "target": target, "backend": backend}
    with pytest.raises(error, match=words):
        suregrad.linear_cross_entropy(**{**arguments, **change})


def test_the_native_backend_does_not_round_float64():
    with pytest.raises(TypeError, match=r"float64.*reference"):
        suregrad.linear_cross_entropy(*random_problem(6, 4, 10, torch.float64), backend="native")


@pytest.mark.parametrize("backend", ["native", "reference", "portable"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_freed_storage_is_refused(backend, when):
    input, weight, target = random_problem(6, 4, 10)
    weight = weight.detach().clone().requires_grad_()

    def loss():
        return suregrad.linear_cross_entropy(input, weight, target, backend=backend)

    step = loss if when == "forward" else loss().backward
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"linear_weight .* holds 0 of the 160 bytes"):
        step()


def test_the_least_budget_is_the_least(fast_runner):
    problem = random_problem(100, 8, 500, torch.bfloat16)
    least = fast_runner.least_budget(*problem)
    check_loss(fast_runner, *problem, memory_budget=least)
    with pytest.raises(ValueError, match=f"least that would do is {least} bytes"):
        fast_runner.loss(*problem, memory_budget=least - 1)


@pytest.mark.parametrize("backend", ["native", "reference", "portable"])
def test_a_failed_allocation_is_a_memory_error(backend):
    huge = torch.ones(1, 1).expand(2**31 - 1, 2**17).requires_grad_()
    input, _, target = random_problem(6, 2**17, 1)
    with pytest.raises(MemoryError):
        suregrad.linear_cross_entropy(input, huge, target, backend=backend)


def test_a_kernel_set_that_the_cpu_lacks_is_an_error(monkeypatch):
    lacking = "avx2" if "neon" in suregrad.backend_info()["available_isas"] else "neon"
    monkeypatch.setenv("SUREGRAD_ISA", lacking)
    with pytest.raises(suregrad.BackendError, match=f'SUREGRAD_ISA is "{lacking}".*generic'):
        suregrad.linear_cross_entropy(*random_problem(6, 4, 10))


def test_backend_info_follows_the_environment_and_torch(native_runner):
    torch.set_num_threads(3)
    info = suregrad.backend_info()
    assert info["isa"] == native_runner.isa
    assert info["threads"] == (3 if info["openmp"] else 1)


def test_the_c_library_is_there():
    assert suregrad.backend_info()["library_error"] is None


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3), (2, *[1] * 7, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_number_of_leading_dimensions(runner, leading, reduction):
    input, weight, target = random_problem(leading, 4, 10)
    check_loss(runner, input, weight, target, reduction=reduction, shift=int(len(leading) > 1))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int32, torch.uint16, torch.uint64], ids=str
)
def test_labels_of_any_integer_dtype(runner, dtype):
    input, weight, target = random_problem((2, 6), 4, 10)
    expected, _ = check_loss(runner, input, weight, target, shift=1)
    assert torch.equal(runner.loss(input, weight, target.to(dtype), shift=1), expected)


@pytest.mark.parametrize(("tokens", "shift"), [(0, 0), (5, 5), (5, 9)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_no_tokens_sum_to_zero(runner, tokens, shift, reduction):
    loss, gradients = check_loss(
        runner, *random_problem(tokens, 4, 10), reduction=reduction, shift=shift
    )
    assert not any(tensor.any() for tensor in (loss, *gradients.values()))


@pytest.mark.parametrize(
    "options",
    [{"token_weight": torch.zeros(6)}, {"weight": torch.zeros(10), "z_loss": 1.0}, {"divisor": 0}],
    ids=["tokens", "classes", "divisor"],
)
def test_a_zero_denominator_gives_zeros_and_a_warning(runner, options):
    with pytest.warns(suregrad.NoLabelsWarning):
        loss, gradients = check_loss(runner, *random_problem(6, 4, 10), **options)
    assert not any(tensor.any() for tensor in (loss, *gradients.values()))


def test_a_divisor_says_that_an_empty_micro_batch_is_expected(runner):
    input, weight, _ = random_problem(6, 4, 10)
    loss, _ = check_loss(runner, input, weight, torch.full((6,), -100), divisor=8)
    assert loss == 0


@pytest.mark.parametrize("options", [{"divisor": 3.0}, {"reduction": "sum"}], ids=str)
def test_token_weights_may_be_negative_where_no_mean_is_taken(runner, options):
    check_loss(runner, *random_problem(6, 4, 10), token_weight=torch.randn(6), **options)


def test_values_as_people_pass_them(runner):
    problem = random_problem(6, 4, 10)
    mask = torch.tensor([True, False] * 3)
    expected = runner.loss(*problem, token_weight=mask.float(), divisor=4.0, logit_scale=0.5)
    options = {"divisor": np.int64(4), "logit_scale": np.float32(0.5), "memory_budget": 1e9}
    loss = runner.loss(*problem, token_weight=mask, ignore_index=None, softcap=0, **options)
    assert_close(loss, expected, 1e-6)
