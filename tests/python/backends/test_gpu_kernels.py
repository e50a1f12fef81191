"""The GPU kernels compile for real cards, and a faulty one is caught before it is used."""

import re
import shutil

import pytest
import torch

import suregrad
from support import Runner, check_loss, random_problem, run
from suregrad._core.version import TORCH_IS_RECENT
from suregrad.backends import first_use
from suregrad.backends.gpu import runtime

pytestmark = pytest.mark.skipif(not TORCH_IS_RECENT, reason="the gpu backend needs torch 2.10")

# What hipRTC declares by itself, and Debian's clang does not.
_HIP_PRELUDE = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
struct index { unsigned x; };
#define threadIdx (index{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (index{__builtin_amdgcn_workgroup_id_x()})
#define __syncthreads __builtin_amdgcn_s_barrier
extern "C" __device__ float expf(float), expm1f(float), floorf(float), log1pf(float), tanhf(float);
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch comes without NVRTC")
@pytest.mark.parametrize(
    "card", [90, *(pytest.param(x, marks=pytest.mark.sweep) for x in (70, 75, 80, 86, 89, 100))]
)
def test_nvrtc_compiles_them_without_spills(card):
    toolkit = tuple(map(int, torch.version.cuda.split(".")))
    if (card < 75 and toolkit >= (13, 0)) or (card >= 100 and toolkit < (12, 8)):
        pytest.skip(f"CUDA {torch.version.cuda} has no sm_{card}")
    code, log = runtime.compiled([f"--gpu-architecture=sm_{card}", "--ptxas-options=-v"])
    assert code.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log) == ["0"] * 3 * len(
        runtime.KERNELS
    ), log
    assert "warning" not in re.sub(r"nvrtc: warning: Architectures prior to .*", "", log)


@pytest.mark.skipif(shutil.which("clang") is None, reason="clang is not installed")
@pytest.mark.parametrize("card", ["gfx90a", "gfx1030"])
def test_clang_compiles_them_for_amd(card):
    options = "-x hip --cuda-device-only -nogpulib -nogpuinc -O2 -Wall -Werror -S -o - -"
    source = _HIP_PRELUDE + runtime.source()
    assembly = run("clang", f"--offload-arch={card}", *options.split(), input=source).stdout
    assert re.findall(r"\.amdhsa_kernel (\w+)", assembly) == list(runtime.KERNELS)


def test_a_kernel_that_never_runs_fails_the_first_use_check(monkeypatch):
    monkeypatch.setitem(runtime.LAUNCHERS, "cpu", lambda *given: None)
    first_use.forget()
    with pytest.raises(suregrad.BackendError, match='"gpu" backend failed its first-use check'):
        suregrad.linear_cross_entropy(*random_problem(4, 3, 5), backend="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_cuda_stream_of_ones_own():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        check_loss(Runner("gpu", device="cuda"), *random_problem(300, 64, 40_000, torch.bfloat16))
