import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import pocl
from support import ALL_RUNNERS, NATIVE_RUNNERS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SUREGRAD_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def _use(runner, monkeypatch):
    if runner.isa:
        monkeypatch.setenv("SUREGRAD_ISA", runner.isa)
    if runner.group:
        pocl.stand_in_for_a_gpu(runner.group, monkeypatch)
    return runner


@pytest.fixture(params=ALL_RUNNERS, ids=str)
def runner(request, monkeypatch):
    """Every backend, kernel set and device that this machine can run."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=[each for each in ALL_RUNNERS if each.backend != "reference"], ids=str)
def fast_runner(request, monkeypatch):
    """Those that are quick enough for large cases, and obey memory_budget."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=NATIVE_RUNNERS, ids=str)
def native_runner(request, monkeypatch):
    return _use(request.param, monkeypatch)
