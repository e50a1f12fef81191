"""The other tests run on whatever this machine has. These say, as skips, what it lacks."""

import os
import platform
from pathlib import Path

import pytest
import torch

import suregrad
from support import ALL_RUNNERS

# What Linux lists in /proc/cpuinfo for a CPU that can run each kernel set.
AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
FEATURES = {
    "generic": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": AVX512,
    "avx512bf16": {*AVX512, "avx512_bf16"},
    "amx": {*AVX512, "avx512_bf16", "amx_tile", "amx_bf16"},
    "neon": {"asimd"},
    "neonbf16": {"asimd", "bf16"},
}


@pytest.mark.parametrize("isa", FEATURES)
def test_a_kernel_set_is_tested_if_the_cpu_can_run_it(isa):
    """It fails if the build has left out a kernel set, or if detection misses one."""
    tested, cpuinfo = isa in [runner.isa for runner in ALL_RUNNERS], Path("/proc/cpuinfo")
    if cpuinfo.exists():
        assert tested == (FEATURES[isa] <= set(cpuinfo.read_text().split()))
    if not tested:
        pytest.skip(
            f"this {platform.machine()} CPU cannot run {isa}, so no test uses those kernels"
        )


def test_every_kernel_set_is_listed_here():
    assert set(suregrad.backend_info()["available_isas"]) <= set(FEATURES)


def test_the_gpu_kernel_is_tested():
    if not torch.cuda.is_available() and "SUREGRAD_TEST_POCL" not in os.environ:
        pytest.skip("there is no GPU, so no test runs the gpu kernel; `make test-pocl` emulates it")
    assert "gpu" in [runner.backend for runner in ALL_RUNNERS]
