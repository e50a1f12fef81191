"""A wrong shape or dtype is a mismatch, whatever else is known about the operation."""

import pytest
import torch

from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments

aten = torch.ops.aten


@torch.library.custom_op("kinds_test::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[::2].clone(), x[1::2].clone()


@halves.register_fake
def _(x):
    return torch.empty_like(x[::2]), torch.empty_like(x[1::2])


@torch.library.custom_op("kinds_test::padded_off_the_cpu", mutates_args=())
def padded_off_the_cpu(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@padded_off_the_cpu.register_fake
def _(x):
    return x.new_empty(len(x) + 8 * (x.device.type != "cpu"))


def verdict(operation, args, change=lambda x: x, place=0, **kwargs):
    finish = Checker().begin(operation, Arguments(args, kwargs))
    result = operation(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return finish(change(result))
    return finish([change(x) if number == place else x for number, x in enumerate(result)])


X = torch.linspace(-2, 3, 24).flip(0).reshape(4, 6)
IDS = torch.tensor([3, 1, 1, 2, 0, 3])
STATISTICS = X.mean(1, keepdim=True), X.std(1, keepdim=True)
CALLS = {
    "no formula": (aten.special_airy_ai.default, [X], 0),
    "the formula reads the result": (aten.avg_pool2d.default, [X.view(2, 2, 6), [1, 2]], 0),
    "indices": (aten.sort.default, [X], 1),
    "saved statistics": (aten.native_layer_norm.default, [X, [6], None, None, 1e-5], 2),
    "a later gradient": (
        aten.native_layer_norm_backward.default,
        [X, X, [6], *STATISTICS, X[0], X[1], [True] * 3],
        1,
    ),
    "foreach": (aten._foreach_exp.default, [[X, X[0]]], 1),
    "foreach without a formula": (aten._foreach_frac.default, [[X, X[0]]], 1),
    "custom": (torch.ops.kinds_test.halves.default, [X], 1),
    "random": (aten.rand_like.default, [X], 0),
    "nonzero": (aten.nonzero.default, [X], 0),
    "masked_select": (aten.masked_select.default, [X, X > 0], 0),
    "a mask as index": (aten.index.Tensor, [X, [X[:, 0] > 0]], 0),
    "unique's counts": (aten._unique2.default, [IDS, True, True, True], 2),
    "repeat_interleave": (aten.repeat_interleave.Tensor, [IDS], 0),
}
CHANGES = {
    "short": lambda x: x[:-1],
    "empty": lambda x: x[:0],
    "an extra dimension": lambda x: x[..., None],
    "narrow": lambda x: x.bfloat16() if x.is_floating_point() else x.int(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_shape_or_dtype_is_a_mismatch(name):
    operation, args, place = CALLS[name]
    assert verdict(operation, args).mismatch is None
    for how, change in CHANGES.items():
        mismatch = verdict(operation, args, change, place).mismatch
        if (name, how) == ("saved statistics", "an extra dimension"):
            assert not mismatch  # the layout of what is saved for backward is the device's own
            continue
        assert mismatch, how
        assert "must return" in mismatch.description, how
        assert mismatch.number == place


def test_a_missing_item_of_a_list_is_a_mismatch():
    finish = Checker().begin(aten._foreach_exp.default, Arguments([[X, X]], {}))
    assert "returned 1 results, but must return 2" in finish([X.exp()]).mismatch.description


def test_an_out_argument_must_be_resized_rightly():
    assert verdict(aten.special_airy_ai.out, [X], out=torch.empty(0)).mismatch is None
    short = verdict(aten.special_airy_ai.out, [X], lambda x: x.resize_(3, 6), out=torch.empty(0))
    assert "must return torch.float32 of shape [4, 6]" in short.mismatch.description


@pytest.mark.parametrize("in_a_list", [False, True])
def test_an_operation_in_place_must_keep_the_shape(in_a_list):
    x = X.clone()
    operation, args = (aten._foreach_frac_, [[x]]) if in_a_list else (aten.frac_, [x])
    finish = Checker().begin(operation.default, Arguments(args, {}))
    result = operation(*args)
    x.resize_(6, 4)
    assert "must return torch.float32 of shape [4, 6]" in finish(result).mismatch.description


def test_a_float_that_decides_the_shape_is_no_mismatch():
    checker = Checker()
    for end in (2.5, 4.5, 2.5):
        finish = checker.begin(aten.arange.default, Arguments([end], {}))
        assert finish(torch.arange(end)).mismatch is None


def test_a_meta_kernel_may_depend_on_the_device():
    assert verdict(torch.ops.kinds_test.padded_off_the_cpu.default, [X[0]]).mismatch is None
