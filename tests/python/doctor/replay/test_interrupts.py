"""Ctrl-C reaches the user only once everything has been put back."""

import copy
import itertools
import signal

import pytest
import torch
from torch import nn

import suregrad
from setups import classifier, mlp
from suregrad.doctor import host


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def injected():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("interrupt", "at", "also_in_the_step"),
    [(ctrl_c, {0}, False), (ctrl_c, {1, 3}, False), (ctrl_c, {2}, True), (injected, {1, 4}, False)],
)
def test_an_interrupt_while_the_state_is_restored(monkeypatch, interrupt, at, also_in_the_step):
    model, loss, optimizer = classifier(mlp(nn.BatchNorm1d(16), nn.Dropout()))
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    overwrite, writes, backward = host.overwrite, itertools.count(), torch.autograd.backward

    def interrupted_overwrite(*tensors):
        if next(writes) in at:
            interrupt()
        overwrite(*tensors)

    def step():
        if also_in_the_step and optimizer.state:
            ctrl_c()
        return loss()

    monkeypatch.setattr(host, "overwrite", interrupted_overwrite)
    with pytest.raises(KeyboardInterrupt):
        suregrad.diagnose(model, step, optimizer)
    assert all(map(torch.equal, weights.values(), model.state_dict().values()))
    assert torch.equal(random_state, torch.get_rng_state())
    assert not optimizer.state
    assert torch.is_grad_enabled()
    assert torch.autograd.backward is backward
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_in_the_step_does_not_wait():
    model, loss, optimizer = classifier(mlp())
    went_on = []

    def step():
        ctrl_c()
        went_on.append(True)
        return loss()

    with pytest.raises(KeyboardInterrupt):
        suregrad.diagnose(model, step, optimizer)
    assert not went_on
