"""What default arguments mean on an accelerator: the choice of backend, and the memory budget."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import imitated_gpu
import pocl
import suregrad
from support import Runner, check_loss, random_problem
from suregrad._core import memory, torch_private
from suregrad._core.version import TORCH_IS_RECENT
from suregrad.backends import devices, first_use, planner
from suregrad.backends.gpu import runtime
from suregrad.losses import budgets

AUTO, MIB = Runner("auto"), 1 << 20
needs_gpu_backend = pytest.mark.skipif(not TORCH_IS_RECENT, reason="gpu needs torch 2.10")
NVIDIA = ["cuda"] * (torch.cuda.is_available() and not torch.version.hip)
NVIDIA += ["pocl"] * ("SUREGRAD_TEST_POCL" in os.environ)


@pytest.fixture(autouse=True)
def nothing_remembered():
    first_use.forget()
    budgets.forget()
    yield
    first_use.forget()
    budgets.forget()


@pytest.fixture
def as_nvidia(monkeypatch):
    imitated_gpu.install(monkeypatch)
    monkeypatch.setattr(devices, "is_nvidia", lambda device: True)


@needs_gpu_backend
@pytest.mark.parametrize("where", NVIDIA)
def test_auto_runs_the_kernel_for_every_loss(where, request, monkeypatch):
    if where == "pocl":
        request.getfixturevalue("as_nvidia")
        pocl.run_kernels(64, monkeypatch)
    runner = AUTO if where == "pocl" else Runner("auto", device="cuda")
    problem = random_problem(64, 16, 300, torch.bfloat16)
    check_loss(runner, *problem)
    launched, launch = [], runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda *given: launched.append(1) or launch(*given))

    input, weight, target = map(runner.move, problem)
    head = nn.Linear(16, 300).to(input)
    model = suregrad.fuse(nn.Sequential(head), head=head, strict=True)
    for loss in (
        lambda: suregrad.linear_cross_entropy(input, weight, target),
        lambda: suregrad.token_stats(input, weight, target),
        lambda: suregrad.cross_entropy(input @ weight.T, target),
        lambda: F.cross_entropy(model(input).float(), target),
    ):
        launched.clear()
        loss()
        assert launched


def without_nvrtc(monkeypatch):
    def missing():
        raise OSError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr(torch_private, "gpu_compiler", missing)
    monkeypatch.setitem(runtime.LAUNCHERS, "cpu", lambda *given: runtime.compiled([]))


def with_a_silent_kernel(monkeypatch):
    monkeypatch.setitem(runtime.LAUNCHERS, "cpu", lambda *given: None)


def with_an_old_torch(monkeypatch):
    monkeypatch.setattr(suregrad._core.version, "TORCH_IS_RECENT", False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(without_nvrtc, "libnvrtc", marks=needs_gpu_backend),
        pytest.param(with_a_silent_kernel, "failed its first-use check", marks=needs_gpu_backend),
        (with_an_old_torch, "needs torch 2.10"),
    ],
)
def test_auto_warns_once_and_uses_portable_but_gpu_raises(as_nvidia, fault, cause, monkeypatch):
    fault(monkeypatch)
    problem = random_problem(64, 16, 300)
    with pytest.warns(RuntimeWarning, match=f'"portable".*{cause}'):
        check_loss(AUTO, *problem)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_loss(AUTO, *problem)
        check_loss(AUTO, *random_problem(64, 16, 300, torch.bfloat16))
    with pytest.raises(suregrad.BackendError, match=cause):
        suregrad.linear_cross_entropy(*problem, backend="gpu")


@pytest.fixture
def planned_budgets(monkeypatch):
    seen, plan = [], planner.plan
    monkeypatch.setattr(
        planner, "plan", lambda job, *x, **y: seen.append(job.budget) or plan(job, *x, **y)
    )
    return seen


@pytest.mark.parametrize(("total", "budget"), [(80 << 30, 2560 * MIB), (4 << 30, 256 * MIB)])
def test_the_default_budget_follows_the_devices_memory(total, budget, planned_budgets, monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda device: total)
    suregrad.linear_cross_entropy(*random_problem(8, 4, 10), backend="portable")
    assert planned_budgets[-1] == budget


@pytest.fixture
def little_memory(monkeypatch):
    """No buffer for kept values may exceed 6 MiB."""
    scratch = memory.scratch

    def limited(length, dtype, device):
        if length * dtype.itemsize > 6 * MIB:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return scratch(length, dtype, device)

    monkeypatch.setattr(memory, "scratch", limited)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_default_gives_way_when_memory_runs_out(
    accelerator, reduction, little_memory, planned_budgets
):
    problem = random_problem(256, 16, 20_000, torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        check_loss(accelerator, *problem, reduction=reduction)
    worked = planned_budgets[-1]
    planned_budgets.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_loss(accelerator, *problem, reduction=reduction)
    assert set(planned_budgets) == {worked}


def test_a_budget_that_was_given_is_not_lowered(accelerator, little_memory):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        accelerator.loss(*random_problem(256, 16, 20_000), memory_budget=256 * MIB)


def test_backward_plans_again_too(accelerator, monkeypatch):
    problem = random_problem(256, 16, 3000, torch.bfloat16)
    check_loss(accelerator, *problem)
    backend, failures = suregrad.backends.BACKENDS[accelerator.backend], [1]
    backward = backend.backward

    def fails_once(*given):
        if failures and failures.pop():
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        backward(*given)

    monkeypatch.setattr(backend, "backward", fails_once)
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        check_loss(accelerator, *problem, reduction="none")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_cuda_device_that_is_nearly_full():
    runner, problem = Runner("auto", device="cuda"), random_problem(4096, 64, 50_000)
    check_loss(runner, *random_problem(8, 4, 10))
    torch.cuda.empty_cache()
    total = devices.total_memory(torch.device("cuda"))
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 200 * MIB) / total)
    try:
        with pytest.warns(RuntimeWarning, match="ran out of memory"):
            check_loss(runner, *problem)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
