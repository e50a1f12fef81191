"""The formulas for accelerators' operators, on imitations of their kernels."""

import functools
import math
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import vendor_formula_cases as cases
from formula_cases import Problem, tiny
from support import needs_python_devices, run_python
from suregrad._core import torch_private
from suregrad.doctor.reference import check
from suregrad.doctor.reference.formulas import recurrent_kernels
from suregrad.doctor.reference.rules import Arguments
from vendor_kernels import KERNELS

aten = torch.ops.aten
FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
OVERRIDEABLE = "_scaled_dot_product_fused_attention_overrideable"
MPS_ATTENTION = "_scaled_dot_product_attention_math_for_mps"
SMALL = tiny(torch.float32)


class Device(torch_private.DispatchMode):
    """Runs the imitations, and keeps the verdicts. `changes` alter the results, by operator."""

    def __init__(self, **changes):
        super().__init__()
        self.changes, self.verdicts = changes, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name not in KERNELS:
            return operation(*args, **kwargs)
        finish = check.Checker().begin(operation, Arguments(args, kwargs))
        result = self.changes.get(name, lambda x: x)(KERNELS[name](*args, **kwargs))
        self.verdicts[name] = finish(result)
        return result

    def outcomes(self, case):
        torch.manual_seed(0)
        with self, torch.inference_mode():
            case()
        return [_outcome(verdict) for verdict in self.verdicts.values()]


def _outcome(verdict):
    if verdict.mismatch:
        return "wrong"
    return verdict.unverifiable or ("right" if verdict.compared else "undetermined")


def outcomes(case, *args, changes=None, **options):
    return Device(**changes or {}).outcomes(functools.partial(case, *args, **options))


def scaled(factor, place=None):
    """Scales one result, or else all of floating point."""

    def change(results):
        if place is not None:
            return *results[:place], results[place] * factor, *results[place + 1 :]
        return tree_map_only(
            torch.Tensor, lambda x: x * factor if x.is_floating_point() else x, results
        )

    return change


def needs(name):
    return pytest.mark.skipif(not hasattr(aten, name), reason=f"this torch has no {name}")


IMITATED = [name for name in cases.DIRECT if name.partition(".")[0] in KERNELS]


@pytest.mark.parametrize("name", IMITATED)
def test_a_healthy_kernel_is_verified_and_a_doubled_one_is_wrong(name):
    case, healthy = functools.partial(cases.DIRECT[name], SMALL), Device()
    assert set(healthy.outcomes(case)) == {"right"}
    for place, operator in enumerate(healthy.verdicts):
        assert Device(**{operator: scaled(2)}).outcomes(case)[place] == "wrong"


def test_a_gradient_that_was_not_asked_for_may_hold_anything():
    def with_garbage(results):
        return [torch.full([3], math.nan) if x is None else x for x in results]

    for name in ("linear.bias_alone", "_mps_convolution.grouped", "_cudnn_rnn.tanh"):
        changes = {x: lambda y: (y[0], *with_garbage(y[1:])) for x in KERNELS if "backward" in x}
        assert outcomes(cases.DIRECT[name], SMALL, changes=changes) == ["right", "right"]


def test_dropout_inside_a_kernel_is_unchecked():
    hidden = ["its dropout mask stays inside the kernel"] * 2
    assert outcomes(cases.attention, EFFICIENT, SMALL, dropout_p=0.1) == hidden
    assert outcomes(cases.rnn, "_lstm_mps", SMALL, num_layers=2, dropout=0.1) == hidden
    with pytest.warns(UserWarning, match="dropout"):  # one layer has none
        assert outcomes(cases.rnn, "miopen_rnn", SMALL, dropout=0.1) == ["right", "right"]


def test_either_of_two_equal_maxima_may_get_the_gradient():
    x, upstream = torch.tensor([[[1.0, 1.0], [0.0, 0.0]]]), torch.ones(1, 1, 1)
    for top, bottom, outcome in (
        ([0, 1], 0, "right"),
        ([0.5, 0.5], 0, "right"),
        ([0, 0], 1, "wrong"),
    ):
        changes = {"max_pool2d_backward": lambda _, y=(top, [bottom, 0.0]): torch.tensor([y])}
        assert outcomes(aten.max_pool2d_backward, upstream, x, [2, 2], changes=changes) == [outcome]


def test_a_convolution_that_is_allowed_tf32_may_use_it():
    x, weight = torch.randn(2, 8, 6, 6), torch.randn(4, 8, 3, 3)
    changes = {"cudnn_convolution": lambda _: torch.conv2d(x.half().float(), weight.half().float())}
    arguments = aten.cudnn_convolution, x, weight, [0, 0], [1, 1], [1, 1], 1, False, False
    assert outcomes(*arguments, True, changes=changes) == ["right"]
    assert outcomes(*arguments, False, changes=changes) == ["wrong"]


# ---- Attention -----------------------------------------------------------------------------------


def test_a_logsumexp_to_base_two_is_right_on_rocm_alone(monkeypatch):
    changes = {EFFICIENT: scaled(1 / math.log(2), 1)}
    assert outcomes(cases.attention, EFFICIENT, SMALL, changes=changes)[0] == "wrong"
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert outcomes(cases.attention, EFFICIENT, SMALL, changes=changes) == ["right", "right"]
    changes[f"{EFFICIENT}_backward"] = scaled(1.01, 1)
    assert outcomes(cases.attention, EFFICIENT, SMALL, changes=changes) == ["right", "wrong"]


def test_rows_that_are_masked_throughout_by_the_least_float_raise_no_alarm():
    query, key, value, upstream = torch.randn(4, 1, 2, 40, 8)
    mask = torch.zeros(1, 2, 40, 40)
    mask[:, :, :10] = mask[..., :10] = torch.finfo(torch.float32).min

    def padded_on_the_left():
        given = {"query": query, "key": key, "value": value, "attn_bias": mask, "dropout_p": 0.0}
        out, logsumexp, seed, offset = cases.call(EFFICIENT, **given, compute_log_sumexp=True)
        given |= {"out": out, "logsumexp": logsumexp, "philox_seed": seed, "philox_offset": offset}
        given |= {"grad_out_": upstream, "grad_input_mask": [True, True, True, False]}
        cases.call(f"{EFFICIENT}_backward", **given)

    assert outcomes(padded_on_the_left) == ["right", "right"]
    upstream[:, :, :10] = 0  # as in training, where padding has no label
    for place in range(3):
        changes = {f"{EFFICIENT}_backward": scaled(1.01, place)}
        assert outcomes(padded_on_the_left, changes=changes) == ["right", "wrong"]


@needs(OVERRIDEABLE)
def test_a_backend_may_save_no_logsumexp():
    changes = {OVERRIDEABLE: lambda results: (results[0], torch.empty(0), *results[2:])}
    assert outcomes(cases.attention, OVERRIDEABLE, SMALL, changes=changes) == ["right", "right"]


@needs(OVERRIDEABLE)
def test_an_output_that_was_merged_with_other_keys_is_not_blamed_on_backward():
    changes = {OVERRIDEABLE: scaled(0.5, 0)}
    _, backward = outcomes(cases.attention, OVERRIDEABLE, SMALL, changes=changes)
    assert "not that of its keys alone" in backward


@needs(MPS_ATTENTION)
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_mps_attention_takes_any_batch_and_a_boolean_mask(batch):
    query, key, value = torch.randn(*batch, 2, 5, 8), torch.randn(2, 7, 8), torch.randn(2, 7, 4)
    mask = torch.rand(5, 7) > 0.3
    mask[0] = False
    arguments = getattr(aten, MPS_ATTENTION), query, key, value, mask
    assert outcomes(*arguments) == ["right"]
    assert outcomes(*arguments, changes={MPS_ATTENTION: scaled(1.01)}) == ["wrong"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (EFFICIENT, {"bias": (1, 1, 1, 1)}),
        pytest.param(OVERRIDEABLE, {"is_causal": True}, marks=needs(OVERRIDEABLE)),
        ("_flash_attention_forward", {"packed": True, "is_causal": True}),
    ],
)
def test_long_sequences_are_sampled(name, options):
    problem = Problem(torch.bfloat16, length=2100)
    run = functools.partial(outcomes, cases.attention, name, problem, heads=(2, 1, 1), **options)
    assert run() == ["right", "right"]
    assert run(changes={x: scaled(2, 2) for x in KERNELS if "backward" in x}) == ["right", "wrong"]


# ---- Recurrent networks --------------------------------------------------------------------------


@pytest.mark.parametrize("packed", [False, True])
def test_a_network_that_is_too_large_is_sampled_and_says_what_was_left_out(monkeypatch, packed):
    monkeypatch.setattr(recurrent_kernels, "_MOST_STATES", 1 << 17)
    monkeypatch.setattr(check, "_FIRST_BUDGET", 1 << 14)
    run = functools.partial(outcomes, cases.rnn, "_cudnn_rnn", SMALL, packed=packed, batch=4100)
    assert run() == ["right", "its weights' gradients are too large to check"]
    assert run(changes={"_cudnn_rnn_backward": scaled(1.01, 0)}) == ["right", "wrong"]


def test_rounding_errors_that_swamp_the_result_leave_it_unchecked():
    x, h = torch.randn(200, 2, 4).bfloat16(), torch.zeros(1, 2, 32).bfloat16()
    chaotic = [torch.randn(32, 4).bfloat16() / 10, torch.randn(32, 32).bfloat16()]
    given = {"input": x, "hx": h, "weight": chaotic, "weight_stride0": 2, "mode": cases.TANH}
    given |= {"hidden_size": 32, "num_layers": 1, "dropout": 0.0, "batch_sizes": []}
    given |= dict.fromkeys(("batch_first", "train", "bidirectional"), False)
    assert "as large as its results" in outcomes(cases.call, "miopen_rnn", **given)[0]


# ---- A whole diagnosis ---------------------------------------------------------------------------


@needs_python_devices
@pytest.mark.parametrize("flags", [[], pytest.param(["--every-operator"], marks=pytest.mark.sweep)])
def test_a_device_that_dispatches_the_vendors_operators(flags):
    result = run_python(Path(__file__).with_name("on_vendor_device.py"), *flags)
    assert "all checks ran" in result.stdout
