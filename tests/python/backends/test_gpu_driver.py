"""Loading and launching a kernel, with the real NVRTC and a stand-in for NVIDIA's driver.

The stand-in is a C library with the driver's signatures, so ctypes passes the arguments as it would
to the real one. It runs no kernel.
"""

import contextlib
import ctypes
import re
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import suregrad
from support import run
from suregrad._core import memory, torch_private
from suregrad._core.version import TORCH_IS_RECENT
from suregrad.backends.gpu import runtime

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not TORCH_IS_RECENT, reason="the gpu backend needs torch 2.10"),
    pytest.mark.skipif(torch.version.cuda is None, reason="this torch comes without NVRTC"),
    pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler"),
]

_DRIVER = r"""
#include <stdint.h>
#include <stdio.h>
#include <string.h>
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201 };
static _Thread_local void *current;
static char primary[4], names[16][32];
static int count;
int is_full;
char image[2048], launch[256];

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : NULL;
    return *text ? 0 : INVALID_VALUE;
}
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = primary + device; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuModuleLoadData(void **module, const void *code) {
    if (!current || is_full) return current ? OUT_OF_MEMORY : INVALID_CONTEXT;
    *module = memcpy(image, code, sizeof image - 1);
    count = 0;
    return 0;
}
int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    *kernel = strcpy(names[count++], name);
    return module == image ? 0 : INVALID_VALUE;
}
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **values, void **extra) {
    if (!current || extra) return current ? INVALID_VALUE : INVALID_CONTEXT;
    sprintf(launch, "%s<<<%u %u %u, %u %u %u, %u, %jx>>>(%g, %jd, %g, %d) on %td", (char *)kernel,
            gx, gy, gz, bx, by, bz, shared, (uintmax_t)stream, **(float **)values[0],
            (intmax_t)*(int64_t *)values[1], *(float *)values[2], *(void **)values[3] == NULL,
            (char *)current - primary);
    return 0;
}
"""


@pytest.fixture
def card(monkeypatch):
    found = types.SimpleNamespace(major=8, minor=0)
    stream = types.SimpleNamespace(cuda_stream=0x7F00_0000_0001)  # more than 32 bits
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    runtime._kernels.cache_clear()
    yield found
    runtime._kernels.cache_clear()


@pytest.fixture
def driver(card, tmp_path, monkeypatch):
    run("cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "driver.so", "-", input=_DRIVER)
    library = ctypes.CDLL(str(tmp_path / "driver.so"))
    monkeypatch.setattr(torch_private, "gpu_driver", lambda: library)
    return library


def text_of(driver, name):
    return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(driver, name)))


def launch():
    arguments = torch.tensor([1.5]), -(2**40), 0.25, None
    runtime.launch(torch.device("cuda", 2), "scale_rows", 70_000, arguments)


def test_each_new_thread_launches_in_the_cards_context_and_on_torchs_stream(driver):
    for _ in range(2):
        with ThreadPoolExecutor() as thread:
            thread.submit(launch).result()
    assert text_of(driver, "image").startswith(b"\x7fELF")
    assert text_of(driver, "launch").decode() == (
        f"scale_rows<<<70000 1 1, 256 1 1, 0, 7f0000000001>>>(1.5, {-(2**40)}, 0.25, 1) on 2"
    )


def test_a_card_that_nvrtc_does_not_know_gets_ptx_for_the_nearest_older_one(driver, card):
    card.major, card.minor = 9, 5
    launch()
    assert re.search(rb"^\.target sm_90$", text_of(driver, "image"), re.MULTILINE)


def test_a_full_card_is_not_taken_for_a_backend_that_cannot_work(driver):
    is_full = ctypes.c_int.in_dll(driver, "is_full")
    is_full.value = 1
    with pytest.raises(suregrad.BackendError, match="cuModuleLoadData") as caught:
        launch()
    assert memory.is_out_of_memory(caught.value)
    is_full.value = 0
    launch()
    assert text_of(driver, "launch").startswith(b"scale_rows")
