"""The work of a Monitor, and of the conclusions of `diagnose`, is linear in the tensors."""

import contextlib
import sys

import pytest
import torch
from torch import nn

import suregrad
from setups import Setup
from suregrad.doctor.checks.shared import healthy
from ways_in import monitored

CASES = {
    "healthy": lambda weight, is_last: weight.sum(),
    "idle": lambda weight, is_last: weight.sum() if is_last else 0,
    "detached": lambda weight, is_last: (weight if is_last else weight.detach()).sum(),
    "zero": lambda weight, is_last: (weight * is_last).sum(),
    "unmoved": lambda weight, is_last: (weight * 1e-20).sum(),
}


def many(count, case):
    model = nn.ModuleList(nn.ParameterList([torch.ones(2)]) for _ in range(count))
    weights = list(model.parameters())

    def step():
        return sum(CASES[case](each, each is weights[-1]) for each in weights)

    return Setup(model, step, torch.optim.SGD(weights, 0.1))


@pytest.fixture
def lines(monkeypatch):
    """Counts the lines of Python that run inside `lines.counting()`."""

    class Lines:
        count = 0

        def trace(self, frame, event, argument):
            self.count += 1
            return self.trace

        @contextlib.contextmanager
        def counting(self):
            previous = sys.gettrace()
            sys.settrace(self.trace)
            try:
                yield
            finally:
                sys.settrace(previous)

    # So that the search of a list counts too.
    monkeypatch.setattr(healthy, "any", lambda items: any(x for x in items), raising=False)
    return Lines()


def assert_linear(lines, work, size):
    """Equal rises in size must cost about the same. Whatever is done only once drops out."""
    counts = []
    for count in (2, size, 2 * size, 3 * size):
        lines.count = 0
        work(count)
        counts.append(lines.count)
    assert 0 < counts[3] - counts[2] < 1.05 * (counts[2] - counts[1]), counts


@pytest.mark.parametrize(
    "case", ["healthy", "idle", pytest.param("unmoved", marks=pytest.mark.sweep)]
)
def test_a_monitor(lines, case):
    def work(count):
        setup = many(count, case)
        with lines.counting():
            assert bool(monitored(setup, 3)) == (case != "healthy")

    assert_linear(lines, work, 100)


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_the_conclusions(lines, case, monkeypatch):
    module = sys.modules[suregrad.diagnose.__module__]
    monkeypatch.setattr(module, "conclude", lambda *given, f=module.conclude: counted(f, *given))

    def counted(function, *given):
        with lines.counting():
            return function(*given)

    assert_linear(lines, lambda count: suregrad.diagnose(*many(count, case), steps=1), 60)
