"""Sums that torch rounds after every term: rounding is a warning, and a fault is an error."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from setups import Setup, cpu_kernel, only_error
from suregrad.doctor.reference import running_sums, values
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments

aten = torch.ops.aten


def repeated_id(count, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Embedding(50, 8, dtype=dtype))
    ids = torch.full((count,), 7)
    return Setup(model, lambda: model(ids).float().sum(), None)


@pytest.mark.parametrize("count", [1024, 4096])
@pytest.mark.parametrize("factor", [-1, 0])
def test_a_spoilt_embedding_gradient_of_many_equal_ids_is_an_error(count, factor):
    def faulty(upstream, ids, rows, *options):
        zeros = upstream.new_zeros(rows, upstream.shape[-1])
        return zeros.index_put((ids,), upstream, accumulate=True) * factor

    with cpu_kernel("embedding_dense_backward", faulty):
        finding = only_error(repeated_id(count), "wrong_result")
    assert (finding.op, finding.parameters) == (
        "aten.embedding_dense_backward.default",
        ["0.weight"],
    )
    assert f"where float64 gives {count}" in finding.message


def test_a_sum_that_stalls_is_a_warning_that_names_the_lost_precision():
    report = suregrad.diagnose(*repeated_id(1024))
    (finding,) = report.findings
    assert report.ok
    assert (finding.kind, finding.severity) == ("wrong_result", "warning")
    assert (finding.op, finding.parameters) == (
        "aten.embedding_dense_backward.default",
        ["0.weight"],
    )
    assert "lost precision" in finding.message
    assert "is 256, where float64 gives 1024" in finding.message
    assert "float32" in finding.fix


@pytest.mark.parametrize(
    ("count", "dtype"), [(1024, torch.float32), (200, torch.bfloat16)], ids=str
)
def test_a_sum_that_keeps_its_precision_has_no_finding(count, dtype):
    assert suregrad.diagnose(*repeated_id(count, dtype)).findings == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_replay_rounds_as_torch_does(dtype):
    terms, expected = (torch.randn(600, 50) + 1).to(dtype), torch.zeros(50, dtype=dtype)
    for row in terms:
        expected += row
    with values.working_in(values.PRECISIONS[dtype]):
        tally = running_sums.one_by_one(terms.double().numpy(), np.zeros(50))
    assert tally.sums.tolist() == expected.tolist()


def verdict_on(operation, args, kernel=None):
    finish = Checker().begin(operation, Arguments(args, {}))
    return finish((kernel or operation)(*args))


def _ids(x):
    return torch.zeros(len(x), dtype=torch.int64)


def _layer_norm(x):
    given, weight = torch.randn_like(x), torch.ones_like(x[0])
    _, *statistics = aten.native_layer_norm(given, weight.shape, weight, weight, 1e-5)
    args = x, given, list(weight.shape), *statistics, weight, weight, [False, True, True]
    return aten.native_layer_norm_backward.default, args


def _convolution(x):
    given, weight = x.new_ones(len(x), 1, 1, 1), x.new_ones(x.shape[1], 1, 1, 1)
    options = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False]
    return aten.convolution_backward.default, (x[..., None, None], given, weight, *options)


def _unfold(x):
    size = min(len(x), 300)
    windows = x.T[:4, :size, None].expand(4, size, size).contiguous()
    return aten.unfold_backward.default, (windows, [4, 2 * size - 1], 1, size, 1)


def _planes(x):
    return x.T.reshape(1, x.shape[1], 4, -1).contiguous()


# Each takes terms of shape [count, sums], and gives an operation and its arguments.
SUMS = {
    "embedding": lambda x: (aten.embedding_dense_backward.default, (x, _ids(x), 2, -1, False)),
    "index_put": lambda x: (aten.index_put_.default, (x[:2].clone(), [_ids(x)], x, True)),
    "index_add": lambda x: (aten.index_add.default, (x[0, :1], 0, _ids(x), x[:, 0])),
    "cumsum": lambda x: (aten.cumsum.default, (x, 0)),
    "layer_norm": _layer_norm,
    "convolution": _convolution,
    "addbmm": lambda x: (aten.addbmm.default, (x[:1], x.new_ones(len(x), 1, 1), x[:, None])),
    "pooling": lambda x: (aten._adaptive_avg_pool3d.default, (_planes(x)[:, :, None], [1, 1, 1])),
    "pooling backward": lambda x: (
        aten._adaptive_avg_pool2d_backward.default,
        (_planes(x), x.new_ones(1, x.shape[1], 1, 1)),
    ),
    "nll_loss": lambda x: (aten.nll_loss_forward.default, (x, _ids(x), None, 1, -100)),
    "through a decomposition": _unfold,
}
TERMS = {
    "equal": lambda n: (torch.rand(64) + 1).expand(n, 64),
    "positive": lambda n: torch.rand(n, 64),
    "centred": lambda n: torch.randn(n, 64),
    "off centre": lambda n: torch.randn(n, 64) + 0.2,
    "heavy tails": lambda n: torch.randn(n, 64) * torch.randn(n, 1).mul(2).exp().clamp(max=99),
    "up, then down": lambda n: F.pad(torch.zeros(n // 2, 64), (0, 0, n // 2, 0), value=2) - 0.9,
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("name", SUMS)
def test_torchs_own_sums_are_never_an_error(name, terms, dtype):
    for count, threads in ((12, 1), (60, 2), (300, 1), (768, 2), (1500, 3), (4096, 1), (4096, 4)):
        torch.set_num_threads(threads)
        verdict = verdict_on(*SUMS[name](TERMS[terms](count).to(dtype).contiguous()))
        assert (verdict.mismatch, verdict.unverifiable) == (None, ""), count
        assert verdict.compared


@pytest.mark.sweep
@pytest.mark.parametrize("count", [60, 300, 1024, 8192])
@pytest.mark.parametrize("terms", TERMS)
def test_any_order_of_the_terms_passes_and_a_flipped_sign_does_not(terms, count):
    """A GPU's atomic additions come in no fixed order."""
    operation, args = SUMS["embedding"](TERMS[terms](count).bfloat16().contiguous())

    def shuffled(x, *rest):
        return operation(x[torch.randperm(len(x))], *rest)

    assert verdict_on(operation, args, shuffled).mismatch is None
    if terms != "up, then down":  # whose sign does depend on the order
        assert verdict_on(operation, args, lambda *given: -operation(*given)).mismatch


@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_long_product_is_the_same_in_runs(columns, dtype, monkeypatch):
    a, b = ((9 * torch.randn(shape)).to(dtype) for shape in [(2, 4, 50), (50, *columns)])
    a, b = values.Stored.of(a) * 3, values.Stored.of(b)
    whole = a @ b
    monkeypatch.setattr(values, "_TERMS_AT_ONCE", 16)
    in_runs = a @ b
    np.testing.assert_allclose(in_runs.value, whole.value, rtol=1e-9, equal_nan=False)
    np.testing.assert_allclose(in_runs.errors, whole.errors, rtol=1e-9, equal_nan=False)
