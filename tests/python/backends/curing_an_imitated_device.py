"""Spoils each operation of a step in turn, on an imitated device, and has each fault cured."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import imitated_device
import small_training
import suregrad
from imitated_device import DEVICE

compute = imitated_device._compute


def spoiling(name):
    def spoilt(operation, arguments, keywords):
        result = compute(operation, arguments, keywords)
        if operation.overloadpacket.__name__ == name:
            tree_leaves(result)[0].mul_(1.5)
        return result

    return spoilt


healthy, ways = small_training.losses_of(*small_training.make(), steps=4), set()
for name in "mm", "addmm", "bmm", "_log_softmax", "gelu_backward", "sqrt", "addcdiv", "sum":
    imitated_device._compute = spoiling(name)
    setup = small_training.make(device=DEVICE)
    report = suregrad.preflight(*setup, steps=1, cure=True)
    with contextlib.ExitStack() as stack:
        for each in report.detours:
            stack.enter_context(each)
        assert len(report.detours) > 1, name  # the device's nll_loss_backward is always faulty
        assert small_training.losses_of(*setup, steps=4) == pytest.approx(healthy, rel=1e-4), name
    ways |= {each.via for each in report.detours}
    assert setup[0].experts.device == DEVICE
assert ways == {"decomposition", "cpu"}, ways
assert torch.ones(2, device=DEVICE).sum().item() == 3
print("all checks ran")
