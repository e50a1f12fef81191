"""Faults in the CPU's own kernels, which imitate those that have been reported on other devices.

Each function is a context manager. A script that imports this module can also enter one for good.
"""

import contextlib
import warnings

import torch
from torch.nn import functional as F

aten = torch.ops.aten
_installed = contextlib.ExitStack()


def install(*faults):
    for fault in faults:
        _installed.enter_context(fault())


@contextlib.contextmanager
def cpu_kernel(name, replacement):
    """Replaces one of torch's own CPU kernels."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl(name, replacement, "CPU")
    try:
        yield
    finally:
        library._destroy()


def zero_gradient_per_token():
    """F1: the backward of nll_loss gives zeros for reduction="none"."""

    def kernel(upstream, input, target, weight, reduction, *rest):
        out = torch.empty_like(input)
        aten.nll_loss_backward(upstream, input, target, weight, reduction, *rest, grad_input=out)
        return out.zero_() if reduction == 0 else out

    return cpu_kernel(aten.nll_loss_backward.default, kernel)


def float_times_bool():
    """T1: the product of a float and a bool is a bool."""

    def kernel(a, b):
        dtype = torch.result_type(a, b)
        product = torch.mul(a, b, out=torch.empty(0, dtype=dtype))
        return product.bool() if getattr(b, "dtype", None) == torch.bool else product

    return cpu_kernel(aten.mul.Tensor, kernel)


def update_skips_strided():
    """T2: an in-place operation of the optimizer leaves a non-contiguous parameter alone."""

    def kernel(x, a, b, *, value=1):
        return torch.addcdiv(x, a, b, value=value, out=x) if x.is_contiguous() else x

    return cpu_kernel(aten.addcdiv_.default, kernel)


def softmax_of_some_lengths():
    """T3: finite, but wrong where the length is no multiple of 4."""

    def kernel(x, dim, half_to_float):
        result = aten._softmax(x, dim, half_to_float, out=torch.empty(0, dtype=x.dtype))
        return result.roll(1, dim) if x.shape[dim] % 4 else result

    return cpu_kernel(aten._softmax.default, kernel)


def attention_of_nan():
    """F4, where math attention was the cure."""

    def kernel(query, *rest, **options):
        return torch.full_like(query, torch.nan), query.new_zeros(query.shape[:3]).float()

    return cpu_kernel(aten._scaled_dot_product_flash_attention_for_cpu.default, kernel)


def gelu_of_nan_in_16_bits():
    """F4, where float32 was the cure."""

    def kernel(x, *, approximate="none"):
        result = aten.gelu(x, approximate=approximate, out=torch.empty_like(x))
        return result if x.dtype != torch.bfloat16 else result.fill_(torch.nan)

    return cpu_kernel(aten.gelu.default, kernel)


def wrong_exponential():
    """No detour helps on the CPU: torch's decomposition of exp is exp."""
    return cpu_kernel(aten.exp.default, lambda x: F.softplus(x))


def doubled_logsumexp():
    def kernel(x, dims, keepdim=False):
        return torch.logsumexp(x, dims, keepdim, out=x.new_empty(0)).mul_(2)

    return cpu_kernel(aten.logsumexp.default, kernel)


def compiler_of_nan(graph, inputs):
    """F4, where not compiling was the cure: a backend for torch.compile."""
    return lambda *given: [each * torch.nan for each in graph(*given)]
