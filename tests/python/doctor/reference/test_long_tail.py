"""Faults in the less common operations are found, and their healthy results pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import operator_coverage
import suregrad
from setups import Setup, only_error
from suregrad.doctor import host, scan
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments

aten = torch.ops.aten


class Spoiling(TorchDispatchMode):
    """Multiplies one result of one operation by a factor."""

    def __init__(self, name, place=0, factor=0.5):
        super().__init__()
        self.name, self.place, self.factor = name, place, factor

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ == self.name:
            spoilt = tree_leaves(result)[self.place]
            spoilt.copy_(spoilt * self.factor)
        return result


def trained(function):
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(12, 6)])
    return Setup(model, lambda: function(model[0]).square().mean(), None)


def bags(x, mode):
    return F.embedding_bag(torch.tensor([1, 5, 2, 2, 7, 9]), x, torch.tensor([0, 2]), mode=mode)


def ctc(x):
    return F.ctc_loss(x.view(6, 2, 6).log_softmax(2), torch.tensor([1, 1, 4, 2]), [6, 4], [3, 1])


def rotated(x):
    turns = torch.polar(torch.ones(3), torch.arange(3.0))
    return torch.view_as_real(torch.view_as_complex(x.view(12, 3, 2)) * turns)[..., 0]


FAULTS = [
    ("binary_cross_entropy", 0, lambda x: F.binary_cross_entropy(x.sigmoid(), torch.eye(12, 6))),
    (
        "binary_cross_entropy_backward",
        0,
        lambda x: F.binary_cross_entropy(x.sigmoid(), torch.eye(12, 6)),
    ),
    ("_ctc_loss_backward", 0, ctc),
    ("cumsum", 0, lambda x: x.flatten().cumsum(0)),
    ("_cdist_backward", 0, lambda x: torch.cdist(x[:7], x[7:])),
    ("_weight_norm_interface_backward", 1, lambda x: torch._weight_norm(x, x[:, :1] + 3, 0)),
    ("_embedding_bag", 2, lambda x: bags(x, "mean")),
    ("_embedding_bag", 3, lambda x: bags(x, "max")),
    ("_fft_c2r", 0, lambda x: torch.fft.irfft(torch.fft.rfft(x)[:, :3], 6)),
    ("polar", 0, rotated),
    ("_linalg_svd", 2, lambda x: torch.linalg.svd(x, full_matrices=False).S),
    ("randn", 0, lambda x: x + torch.randn(400, 12, 6)),
]


@pytest.mark.parametrize(("name", "place", "function"), FAULTS, ids=[x[0] for x in FAULTS])
def test_a_fault_is_blamed_on_its_operation(name, place, function):
    report = suregrad.diagnose(*trained(function), steps=1)
    assert (report.errors, [x for x in report.unchecked if "aten." in x]) == ([], [])
    with Spoiling(name, place):
        finding = only_error(trained(function), "wrong_result", steps=1)
    assert finding.op.startswith(f"aten.{name}.")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize(("length", "factor"), [(13, 1.05), (13, 2.03), (41, 1 / 3), (20011, 2.5)])
def test_interpolation_may_round_its_coordinates(mode, length, factor):
    model = nn.ParameterList([torch.randn(1, 2, length, dtype=torch.float64)])
    report = suregrad.diagnose(
        model, lambda: F.interpolate(model[0], None, factor, mode).square().sum(), steps=1
    )
    assert "wrong_result" not in [each.kind for each in report.findings]
    assert not [x for x in report.unchecked if "aten." in x]


def test_a_stable_sort_must_keep_the_order_of_equal_elements():
    x = torch.tensor([1.0, 0.0, 1.0])
    for stable in (False, True):
        finish = Checker().begin(aten.sort.stable, Arguments([x], {"stable": stable}))
        assert bool(finish((x.sort().values, torch.tensor([1, 2, 0]))).mismatch) == stable


def test_a_formula_that_needs_the_result_still_gets_the_overwritten_argument():
    x, noise = torch.randn(99), torch.empty(99)
    args = [x, noise, 0.1, 0.3, True]
    finish = Checker().begin(aten.rrelu_with_noise_.default, Arguments(args, {}))
    verdict = finish(aten.rrelu_with_noise_(*args))
    assert verdict.compared
    assert not verdict.mismatch


def test_a_zero_tensor_has_no_memory_and_reads_as_zeros():
    zeros = torch._efficientzerotensor((3, 4))
    assert scan.scan(zeros).all_zero
    assert not host.values(zeros).any()
    assert torch.equal(host.copy_with_strides(zeros), torch.zeros(3, 4))
    model = nn.ParameterList([torch.randn(4)])
    report = suregrad.diagnose(model, lambda: model[0].sgn().sum())
    assert [each.kind for each in report.errors] == ["zero_gradient"]


def images(x):
    return x.view(2, 2, 3, 6)


COMPOSITES = {
    "batch_norm": lambda x: F.batch_norm(images(x), torch.zeros(2), torch.ones(2)),
    "instance_norm": lambda x: F.instance_norm(images(x)),
    "group_norm": lambda x: F.group_norm(images(x), 2),
    "item": lambda x: x[0, 0].item(),
    "to": lambda x: images(x).to(torch.float64, memory_format=torch.channels_last),
    "max_pool2d": lambda x: F.max_pool2d(images(x), 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(images(x), 2),
    "conv_transpose2d": lambda x: F.conv_transpose2d(images(x), images(x)[:, :1], groups=2),
    "pad": lambda x: F.pad(images(x), [1, 2, 1, 0], "circular"),
    "embedding_bag": lambda x: bags(x, "mean"),
    "argwhere": lambda x: (x > 0).argwhere(),
    "argsort": lambda x: x.argsort(),
    "nll_loss_nd": lambda x: F.nll_loss(images(x), torch.eye(3, 6).long().expand(2, 3, 6)),
    "dropout": lambda x: F.dropout(x, training=False) + 1,
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(*[images(x)] * 3),
}


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.verdicts = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        wrong = [x + 1 for x in result] if isinstance(result, (list, tuple)) else result + 1
        self.verdicts[op.overloadpacket.__name__] = [
            Checker().begin(op, Arguments(args, kwargs or {}))(each) for each in (result, wrong)
        ]
        return result


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_operator_is_checked_in_inference_mode(name):
    with torch.inference_mode():
        x = torch.randn(12, 6)
        with Checking() as checking:
            COMPOSITES[name](x)
    healthy, wrong = checking.verdicts[name]
    assert (healthy.mismatch, healthy.unverifiable) == (None, "")
    assert wrong.mismatch


@pytest.mark.sweep
@pytest.mark.parametrize("inference", [False, True], ids=["training", "inference"])
def test_torchs_own_samples_raise_no_false_alarm(inference):
    outcomes = list(operator_coverage.sweep(["*"], torch.float32, 3, inference))
    assert len(outcomes) > 500
    assert [each for each in outcomes if each.false_alarms or each.crashes] == []
    if not inference:
        assert len([each for each in outcomes if each.unchecked]) < 30
