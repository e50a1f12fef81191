"""What the losses need to know about a device."""

import functools

import torch

from suregrad._core import memory, torch_private
from suregrad._core.errors import BackendError

LEAST_DEFAULT_BUDGET = 256 << 20
_SHARE_OF_MEMORY = 32


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def is_nvidia(device: torch.device) -> bool:
    """ROCm's devices have the type "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


def has_float64(device: torch.device) -> bool:
    """MPS, DirectML and some of Intel's GPUs do not."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in ("cpu", "cuda")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that the host must not wait for the device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_first_use_in_a_graph(device: torch.device) -> None:
    if is_capturing(device):
        raise BackendError(
            f"The first call on {device} in each dtype checks the device against known answers, "
            "which cannot be done while a CUDA graph is being captured. Run one step before the "
            "capture, as the warm-up of torch.cuda.graph does."
        )


@functools.cache
def total_memory(device: torch.device) -> int:
    """In bytes. 0 for the CPU, and for a device that does not say, such as DirectML."""
    if device.type in ("cuda", "xpu") and getattr(torch, device.type).is_available():
        return int(getattr(torch, device.type).get_device_properties(device).total_memory)
    if device.type == "mps" and hasattr(torch.mps, "recommended_max_memory"):
        return torch.mps.recommended_max_memory()
    return 0


def default_budget(device: torch.device) -> int:
    return max(total_memory(device) // _SHARE_OF_MEMORY, LEAST_DEFAULT_BUDGET)


def multiplies_16_bits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch.mm takes operands of this 16-bit dtype and gives a float32 result."""
    return not is_cpu(device) and _gives_float32(device, dtype, accumulates=False)


def accumulates_16_bits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch.addmm can also add such a product to float32 sums. Torch 2.8 cannot."""
    return _gives_float32(device, dtype, accumulates=True)


def forget() -> None:
    _gives_float32.cache_clear()


@functools.cache
def _gives_float32(device: torch.device, dtype: torch.dtype, accumulates: bool) -> bool:
    """Tries a product whose exact result does not fit 16 bits."""
    refuse_first_use_in_a_graph(device)
    try:
        with torch_private.unobserved():
            left = torch.tensor([[1.0, 2.0**-12] * 8] * 8, dtype=dtype, device=device)
            right = torch.ones_like(left).t()
            result = torch.mm(left, right, out_dtype=torch.float32)
            if accumulates:
                torch.addmm(result, left, right, out_dtype=torch.float32, out=result)
            expected = (8 + 2.0**-9) * (2 if accumulates else 1)
            return result.dtype == torch.float32 and bool((result == expected).all())
    except (RuntimeError, TypeError) as error:
        if memory.is_out_of_memory(error):
            raise  # it says nothing about the device, so it must not be remembered as "no"
        return False


def wait_for(device: torch.device) -> None:
    """Returns once the device has done all that it was given."""
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type != "cpu":
        # DirectML has no synchronize, but a copy to the host waits for all work that came before.
        torch.empty(1, device=device).cpu()
