"""`detour`: each way gives what a healthy kernel gives, and really avoids the faulty one."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import faulty_kernels as faults
import suregrad
from support import assert_close

aten = torch.ops.aten
NLL = "aten.nll_loss_backward.default"
ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"


def learns():
    logits = torch.randn(4, 5, requires_grad=True)
    F.cross_entropy(logits, torch.arange(4), reduction="none").sum().backward()
    return bool(logits.grad.any())


def test_it_acts_at_once_on_every_thread_until_it_is_removed():
    with faults.zero_gradient_per_token():
        detour, seen = suregrad.detour(NLL, "decomposition"), []
        thread = threading.Thread(target=lambda: seen.append(learns()))
        thread.start()
        thread.join()
        assert (detour.op, detour.via, seen) == (NLL, "decomposition", [True])
        detour.remove()
        detour.remove()
        assert not learns()


def test_it_outlasts_its_handle_and_a_kernel_that_is_registered_later():
    remove = suregrad.detour(NLL, "decomposition").undo.close
    gc.collect()
    with faults.zero_gradient_per_token():
        assert learns()
        remove()
        assert not learns()


def test_the_latest_detour_of_an_operation_rules():
    with faults.zero_gradient_per_token(), suregrad.detour(NLL, "decomposition") as first:
        with suregrad.detour(aten.nll_loss_backward.default, "contiguous"):
            assert not learns()
        assert learns()
        with suregrad.detour(NLL, "decomposition"):
            first.remove()
            assert learns()


@pytest.mark.parametrize(
    ("op", "via", "words"),
    [
        ("aten.no_such.default", "cpu", "no operation"),
        ("", "cpu", "no operation"),
        ("aten.mul", "cpu", "aten.mul.Tensor"),
        (NLL, "float64", "'contiguous', 'float32'"),
        ("torch.compile", "cpu", "'eager'"),
        ("aten.softmax.int", "float32", "turns it into other operations"),
        ("aten.view.default", "contiguous", "no detour"),
        ("aten.convolution.default", "decomposition", "no decomposition"),
    ],
)
def test_a_detour_that_could_do_nothing_is_refused(op, via, words):
    with pytest.raises(ValueError, match=words):
        suregrad.detour(op, via)


def test_a_decomposition_that_ends_at_the_same_kernel_raises():
    circle = pytest.raises(RuntimeError, match=r"calls aten\.exp\.default again")
    with suregrad.detour("aten.exp.default", "decomposition"), circle:
        torch.ones(2).exp()


@pytest.mark.parametrize("via", ["contiguous", "float32", "decomposition", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_results_are_written_back_through_the_strides(via, dtype):
    def compute():
        torch.manual_seed(0)
        memory, a, b = (torch.rand(3, 6, 8, dtype=dtype) + 1).unbind()
        part, out = memory[1::2, 2:].T, memory[::2, :6].T
        assert part.addcdiv_(a[:3, :6].T, b[0, :3], value=2) is part
        assert torch.addcdiv(a[:, :3], a[:, :3], b[:, :3], out=out) is out
        torch._foreach_addcdiv_([memory[0], memory[:, 1]], [a[0], a[:, 0]], [b[0], b[:, 0]], [1, 2])
        return memory, torch.addcdiv(a.T, a.T, b.T), torch.addcdiv(a, a, b, out=a.new_empty(0))

    expected = compute()
    names = "addcdiv_.default", "addcdiv.default", "_foreach_addcdiv_.ScalarList"
    first, second, third = (suregrad.detour(f"aten.{name}", via) for name in names)
    with first, second, third:
        found = compute()
    for x, right in zip(found, expected, strict=True):
        assert (x.dtype, x.stride()) == (right.dtype, right.stride())
        assert_close(x, right, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("via", ["contiguous", "float32", "decomposition"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_keeps_its_statistics_and_gradients(via, dtype):
    def compute(dtype):
        norm, x = nn.BatchNorm1d(4).to(dtype), start.to(dtype).requires_grad_()
        (norm(x.T) ** 3).sum().backward()
        return x.grad, norm.weight.grad, norm.running_mean, norm.running_var

    start = torch.rand(4, 9).to(dtype).detach()
    expected = compute(torch.float64)
    forward = suregrad.detour("aten.native_batch_norm.default", via)
    with forward, suregrad.detour("aten.native_batch_norm_backward.default", via):
        found = compute(dtype)
    for x, right in zip(found, expected, strict=True):
        assert x.dtype == dtype
        assert_close(x, right, 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["plain", "causal", "masked", "scaled", "grouped"])
def test_attention_by_products_matches_float64(case, dtype):
    if case == "grouped" and torch.__version__ < "2.9":
        case = "plain"  # an older CPU kernel has no grouped queries
    heads = 2 if case == "grouped" else 4
    start = [torch.randn(2, x, n, 8).to(dtype) for x, n in ((4, 5), (heads, 7), (heads, 7))]
    options = {
        "causal": {"is_causal": True},
        "masked": {"attn_mask": torch.ones(5, 7).triu().bool()},
        "scaled": {"scale": 0.7},
        "grouped": {"enable_gqa": True},
    }.get(case, {})

    def compute(dtype):
        inputs = [x.detach().to(dtype).requires_grad_() for x in start]
        out = F.scaled_dot_product_attention(*inputs, **options)
        return out, *torch.autograd.grad(out, inputs, start[0].to(dtype))

    expected = compute(torch.float64)
    with faults.attention_of_nan():
        assert compute(dtype)[0].isnan().all()
        with suregrad.detour(ATTENTION, "decomposition"):
            found = compute(dtype)
    for x, right in zip(found, expected, strict=True):
        assert x.dtype == dtype
        assert_close(x, right, 4 * torch.finfo(dtype).eps)


def test_a_decomposition_refuses_what_the_kernel_refuses():
    with suregrad.detour("aten.add_.Tensor", "decomposition"):
        for x, other in (torch.zeros(3), torch.ones(2, 3)), (torch.arange(3), torch.ones(3)):
            with pytest.raises(RuntimeError, match="cannot write"):
                x.add_(other)


def test_detours_of_the_compiler_are_removed_in_any_order():
    compiled = torch.compile(torch.neg, backend=faults.compiler_of_nan)
    first, second = (suregrad.detour("torch.compile", "eager") for _ in range(2))
    first.remove()
    assert compiled(torch.ones(1)).item() == -1
    second.remove()
    assert compiled(torch.ones(1)).isnan()


def test_numbers_sparse_tensors_and_meta_tensors_pass():
    with suregrad.detour("aten.mul.Tensor", "float32"):
        half = torch.tensor([3.0], dtype=torch.float16)
        assert (half * 2.5).tolist() == [7.5]
        assert (half * 2.5).dtype == torch.float16
        assert (torch.tensor([2**40 + 1]) * 3).item() == 3 * 2**40 + 3
        assert (torch.eye(2).to_sparse() * torch.eye(2)).is_sparse
        assert (half.to("meta") * 2).is_meta


def test_factories_and_conversions_have_detours_too():
    ranges = suregrad.detour("aten.arange.default", "float32")
    with ranges, suregrad.detour("aten._to_copy.default", "contiguous"):
        assert torch.arange(3, dtype=torch.bfloat16).dtype == torch.bfloat16
        assert torch.arange(6).view(2, 3).T.float().tolist() == [[0, 3], [1, 4], [2, 5]]
        assert torch.arange(3, device="meta").is_meta
    assert torch.arange(3).tolist() == [0, 1, 2]
