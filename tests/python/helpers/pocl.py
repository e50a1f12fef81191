"""Runs the GPU kernels' own source on PoCL, behind the real chunk loop and argument packing."""

import ctypes
import functools
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

from suregrad.backends.gpu import runtime

_ALL_DEVICES, _BUILD_LOG = 0xFFFFFFFF, 0x1183
# OpenCL, unlike CUDA, keeps a launch's arguments in the kernel, which all threads share.
_ONE_AT_A_TIME = threading.Lock()


@functools.cache
def _library():
    return ctypes.CDLL("libOpenCL.so.1")


def _call(name, *arguments):
    status = getattr(_library(), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def _create(name, *arguments):
    function, status = getattr(_library(), name), ctypes.c_int()
    function.restype = c_void_p
    made = c_void_p(function(*arguments, byref(status)))
    assert status.value == 0, f"{name} gave {status.value}"
    return made


@functools.cache
def _program(group):
    platform, device = c_void_p(), c_void_p()
    _call("clGetPlatformIDs", 1, byref(platform), None)
    _call("clGetDeviceIDs", platform, c_uint64(_ALL_DEVICES), 1, byref(device), None)
    context = _create("clCreateContext", None, 1, byref(device), None, None)
    source = ctypes.c_char_p(runtime.source(group).encode())
    program = _create("clCreateProgramWithSource", context, 1, byref(source), None)
    if _library().clBuildProgram(program, 1, byref(device), b"-Werror", None, None):
        log = ctypes.create_string_buffer(1 << 16)
        _call("clGetProgramBuildInfo", program, device, _BUILD_LOG, c_size_t(len(log)), log, None)
        raise AssertionError(log.value.decode())
    kernels = {x: _create("clCreateKernel", program, x.encode()) for x in runtime.KERNELS}
    return _create("clCreateCommandQueue", context, device, c_uint64(0)), kernels


def _enqueue(group, device, name, groups, arguments):
    """PoCL's CPU device shares the host's memory, so it takes torch's pointers as they are."""
    queue, kernels = _program(group)
    for place, value in enumerate(map(runtime.packed, arguments)):
        if isinstance(value, c_void_p) and value.value:
            _call("clSetKernelArgSVMPointer", kernels[name], place, value)
        else:
            _call(
                "clSetKernelArg", kernels[name], place, c_size_t(ctypes.sizeof(value)), byref(value)
            )
    sizes = byref(c_size_t(groups * group)), byref(c_size_t(group))
    _call("clEnqueueNDRangeKernel", queue, kernels[name], 1, None, *sizes, 0, None, None)
    _call("clFinish", queue)


def launch(group, *arguments):
    with _ONE_AT_A_TIME:
        _enqueue(group, *arguments)


def run_kernels(group, monkeypatch):
    """Lets the gpu backend take tensors on the CPU."""
    monkeypatch.setitem(runtime.LAUNCHERS, "cpu", functools.partial(launch, group))
