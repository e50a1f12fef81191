import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import imitated_gpu
import pocl
from support import ALL_RUNNERS, MAIN_RUNNERS, NATIVE_RUNNERS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SUREGRAD_TEST_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    # Torch 2.4's compiler links with -ffast-math, and loading such code flushes subnormals to zero.
    torch.set_flush_denormal(False)


def _use(runner, monkeypatch):
    if runner.isa:
        monkeypatch.setenv("SUREGRAD_ISA", runner.isa)
    if runner.group:
        pocl.run_kernels(runner.group, monkeypatch)
    if runner.group or runner.imitated:
        imitated_gpu.install(monkeypatch)
    return runner


def _params(runners):
    """Each kernel set but the best is a sweep, as the C tests hold them all to the reference.

    So is the imitation of a GPU, which `make test` leaves to the tests that take `accelerator`.
    """
    return [
        pytest.param(x, marks=[pytest.mark.sweep] * (x in NATIVE_RUNNERS[1:] or x.imitated))
        for x in runners
    ]


@pytest.fixture(params=_params(ALL_RUNNERS), ids=str)
def runner(request, monkeypatch):
    """Every backend, kernel set and device that this machine can run."""
    return _use(request.param, monkeypatch)


@pytest.fixture(
    params=_params(each for each in ALL_RUNNERS if each.backend != "reference"), ids=str
)
def fast_runner(request, monkeypatch):
    """Those that are quick enough for large cases, and obey memory_budget."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=_params(MAIN_RUNNERS), ids=str)
def main_runner(request, monkeypatch):
    """One of each backend. The C tests hold every kernel set to the reference."""
    return _use(request.param, monkeypatch)


@pytest.fixture(
    params=_params(each for each in MAIN_RUNNERS if each.backend != "reference"), ids=str
)
def fast_main_runner(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture(
    params=[
        pytest.param(each, marks=[pytest.mark.sweep] * (each != MAIN_RUNNERS[0]))
        for each in MAIN_RUNNERS
        if each.backend != "reference"
    ],
    ids=str,
)
def long_runner(request, monkeypatch):
    """As `fast_main_runner`, for long tests. All but the default backend are sweeps."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=_params(NATIVE_RUNNERS), ids=str)
def native_runner(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture(params=[each for each in ALL_RUNNERS if each.is_accelerator], ids=str)
def accelerator(request, monkeypatch):
    """Those that follow an accelerator's plans, really or in imitation."""
    return _use(request.param, monkeypatch)
