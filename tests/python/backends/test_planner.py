"""The planner's schedules and counts, beside what a run on an accelerator dispatches and holds."""

import pytest
import torch

from suregrad._core.version import TORCH_IS_RECENT
from suregrad.backends import planner
from suregrad.backends.interface import Head
from suregrad.backends.planner import job as jobs
from suregrad.losses import passes
from tracing import traced

pytestmark = pytest.mark.skipif(not TORCH_IS_RECENT, reason="mm has no out_dtype in this torch")

MIB = 1 << 20
BUDGET_OF_80_GB = 2500 * MIB


def call_of(
    backend,
    shape=(8192, 2304, 256_000),
    dtype=torch.bfloat16,
    trains=("input", "weight"),
    upstream=jobs.SCALAR,
    budget=BUDGET_OF_80_GB,
    softcap=0.0,
    needs_logits=jobs.NEVER,
):
    """A hidden size of 0 stands for logits that are given."""
    tokens, hidden, vocab = shape

    def new(*sizes):
        return torch.empty(sizes, dtype=dtype, device="meta")

    operands = (new(tokens, hidden), new(vocab, hidden)) if hidden else (new(tokens, vocab), None)
    bias = new(vocab) if "bias" in trains else None
    head = Head(*operands, bias, None, None, 1.0, softcap, None, budget, backend)
    needs = [name in trains for name in ("input", "weight", "bias")]
    return head, passes.Request(tokens, needs, upstream, needs_logits)


FROZEN = {"trains": ["input"]}
CASES = {
    "trained": {},
    "wide": {"shape": (8192, 4096, 128_256)},
    "odd sizes": {"shape": (3001, 768, 50_257)},
    "small": {"shape": (512, 576, 49_152)},
    "frozen": FROZEN,
    "frozen, softcap": {**FROZEN, "softcap": 30.0},
    "frozen, float32": {**FROZEN, "dtype": torch.float32},
    "1 GiB": {"budget": 1024 * MIB},
    "256 MiB": {"budget": 256 * MIB},
    "per token": {"upstream": jobs.PER_TOKEN},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32},
    "softcap": {"softcap": 30.0},
    "bias": {"trains": ["input", "weight", "bias"]},
    "label smoothing": {"needs_logits": jobs.ALWAYS},
    "given logits": {"shape": (8192, 0, 32_000), **FROZEN},
    "no gradient": {"trains": []},
}


@pytest.fixture(params=["gpu", "portable"])
def backend(request):
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_the_counts_are_those_of_a_run(backend, case, monkeypatch):
    head, request = call_of(backend, **CASES[case])
    plan, trace = traced(head, request, monkeypatch)
    hidden = 0 if head.linear_weight is None else head.input.shape[1]
    one_product = request.tokens * hidden * head.vocab
    # A bias's gradient is a thin product of its own.
    slack = 8 / hidden if head.linear_bias is not None else 1e-12
    assert trace.multiply_adds == pytest.approx(plan.counts.products * one_product, rel=slack)
    assert plan.counts.bytes_moved == pytest.approx(trace.bytes_moved, rel=0.1)
    assert plan.counts.launches == pytest.approx(trace.launches, rel=0.25)
    assert trace.peak <= plan.counts.peak_scratch
    assert trace.peak <= head.memory_budget + 16 * request.tokens * hidden + 16 * MIB
    if hidden:
        assert plan.counts.peak_scratch <= 2 * trace.peak


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 3),
        ({"shape": (8192, 4096, 128_256)}, 3),
        ({"shape": (20_000, 1024, 32_000), "softcap": 30.0}, 3),
        ({"dtype": torch.float32}, 3),
        ({"upstream": jobs.PER_TOKEN, "budget": 5000 * MIB}, 3),
        (FROZEN, 2),
        ({**FROZEN, "upstream": jobs.PER_TOKEN, "budget": 256 * MIB}, 2),
        ({**FROZEN, "upstream": jobs.PER_STATISTIC, "needs_logits": jobs.MAYBE}, 2),
        ({"trains": []}, 1),
    ],
)
def test_nothing_is_recomputed_where_the_budget_allows(backend, options, products, monkeypatch):
    head, request = call_of(backend, **options)
    _, trace = traced(head, request, monkeypatch)
    assert trace.multiply_adds == products * head.input.numel() * head.vocab


@pytest.mark.parametrize("options", [{}, FROZEN], ids=["trained", "frozen"])
def test_the_kernel_passes_over_each_tile_once(options, monkeypatch):
    head, request = call_of("gpu", **options)
    plan, trace = traced(head, request, monkeypatch)
    assert "differentiate" not in trace.kernels
    assert trace.kernels.count("summarize") * plan.counts.products == trace.matrix_products
    # Each logit is read in float32, and its exponential is written in bfloat16.
    assert trace.bytes_moved < 1.1 * (4 + 2) * request.tokens * head.vocab


def test_ignored_tokens_cost_no_products(backend, monkeypatch):
    head, request = call_of(backend, **FROZEN)
    _, trace = traced(head, request, monkeypatch, live=3000)
    assert trace.multiply_adds == 2 * 3000 * head.linear_weight.numel()


@pytest.mark.parametrize("options", [{}, FROZEN, {"upstream": jobs.PER_TOKEN}], ids=str)
def test_every_budget_is_kept(backend, options):
    head, request = call_of(backend, **options)
    for budget in (int(16 * MIB * 1.5**step) for step in range(18)):
        job = passes.job_of(head, request, budget)._replace(multiplies_16_bits=True)
        counts = planner.plan(job).counts
        assert counts.products <= 4
        assert counts.peak_scratch <= budget + 16 * head.input.numel() + 16 * MIB
