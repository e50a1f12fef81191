"""Each loss is right, or raises BackendError, whichever one of its operations is faulty."""

import functools
import tracemalloc
import types

import pytest
import torch
from torch import nn

import suregrad
from setups import Setup, adamw, cpu_kernel
from spoiling import FAULTS, Fault, Spoiling
from support import assert_close, random_problem, run_python
from suregrad.backends import audit, call_kinds, first_use

TOKENS, HIDDEN, VOCAB = (3, 24), 6, 150


@pytest.fixture(autouse=True)
def nothing_remembered():
    first_use.forget()
    yield
    first_use.forget()


def operands(dtype):
    """Strided where a caller's often are, with some labels ignored."""
    given = types.SimpleNamespace(head=nn.Linear(HIDDEN, VOCAB).to(dtype))
    given.head.register_forward_hook(lambda *_: None)  # so that it is called chunk by chunk
    given.x = torch.randn(*TOKENS[::-1], HIDDEN).to(dtype).transpose(0, 1).requires_grad_()
    given.logits = torch.randn(TOKENS[0], VOCAB, TOKENS[1]).to(dtype).requires_grad_()
    given.shares = torch.rand(*TOKENS, VOCAB).softmax(-1).to(dtype).requires_grad_()
    given.heads = torch.randn(VOCAB, 2, HIDDEN).to(dtype).requires_grad_()
    given.y = torch.randint(VOCAB, TOKENS).masked_fill(torch.rand(TOKENS) < 0.3, -100)
    given.ids, given.mask = torch.stack([given.y, given.y.flip(1)], -1), given.y >= 0
    given.teacher = torch.randn(*TOKENS, 4).to(dtype), torch.randn(VOCAB, 4).to(dtype)
    given.weights = {"weight": torch.rand(VOCAB) + 0.5, "token_weight": torch.rand(TOKENS) + 0.5}
    given.scale, given.w, given.b = torch.rand(3, 1) + 0.5, given.head.weight, given.head.bias
    given.trained = [given.x, given.w, given.b, given.logits, given.shares, given.heads]
    return given


OPTIONS = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}
SMALL = {"memory_budget": 110_000}
linear = suregrad.linear_cross_entropy


def through_the_head(p, target, **options):
    loss = suregrad.LinearCrossEntropyLoss(p.head, shift=1, **SMALL, **options)
    return loss(p.x, target, token_weight=p.weights["token_weight"])


LOSSES = {
    "plain": lambda p, **k: linear(p.x, p.w, p.y, **k),
    "frozen head": lambda p, **k: linear(p.x, p.w.detach(), p.y, divisor=7, **k),
    "every option": lambda p, **k: linear(
        p.x, p.w, p.y, linear_bias=p.b, shift=1, logit_scale=p.scale, **p.weights, **OPTIONS, **k
    ),
    "small budget": lambda p, **k: linear(
        p.x, p.w, p.y, linear_bias=p.b, memory_budget=72_000, **k
    ),
    "several heads": lambda p, **k: linear(p.x, p.heads, p.ids, **k),
    "global_divisor": lambda p, **k: linear(
        p.x, p.w, p.y, divisor=suregrad.global_divisor([p.y, p.y[:2]]), **k
    ),
    "cross_entropy": lambda p, **k: suregrad.cross_entropy(p.logits, p.y, reduction="none", **k),
    "token_stats": lambda p, **k: suregrad.token_stats(p.x, p.w, p.y, **k),
    "token_stats of logits": lambda p, **k: suregrad.token_stats(p.logits.mT, p.y, softcap=5.0),
    "token_logprobs": lambda p, **k: suregrad.token_logprobs(p.x, p.w, p.ids, **k),
    "top_logprobs": lambda p, **k: suregrad.top_logprobs(p.x, p.w, 3, **k),
    "probabilities": lambda p, **k: linear(
        p.x, p.w, p.shares, shift=1, reduction="none", **p.weights, **OPTIONS, **k
    ),
    "kl": lambda p, **k: suregrad.linear_divergence(p.x, p.w, *p.teacher, mask=p.mask, **k),
    "jsd": lambda p, **k: suregrad.linear_divergence(p.x, p.w, *p.teacher, kind="jsd", **k),
    "chunked head": lambda p, **k: through_the_head(p, p.y, logit_scale=p.scale, **k),
    "chunked head, per token": lambda p, **k: through_the_head(p, p.y, reduction="none", **k),
    "chunked head, probabilities": lambda p, **k: through_the_head(p, p.shares, **k),
    "ChunkedLoss": lambda p, **k: suregrad.ChunkedLoss(
        p.head, functools.partial(suregrad.cross_entropy, reduction="sum", **k), num_chunks=2
    )(p.x, p.y, divisor=5),
}


class Trial:
    """One loss, with its results and gradients where nothing is faulty."""

    def __init__(self, name, backend, dtype=torch.float32):
        self._given, self._loss = operands(dtype), functools.partial(LOSSES[name], backend=backend)
        self.name = name
        floats = [x for x in self._forward() if x.requires_grad]
        self._upstream = [torch.rand_like(x) + 1.5 for x in floats]
        self.right = self.run()

    def _forward(self):
        results = self._loss(self._given)
        return list(results) if isinstance(results, tuple) else [results]

    def run(self):
        results = self._forward()
        floats, trained = [x for x in results if x.requires_grad], self._given.trained
        gradients = torch.autograd.grad(floats, trained, self._upstream, allow_unused=True)
        return [*results, *(x for x in gradients if x is not None)]

    def operations(self):
        with Spoiling() as recorder:
            self.run()
        return list(recorder.seen)

    def outcome(self, op, fault):
        try:
            with Spoiling(op, fault):
                found = self.run()
        except suregrad.BackendError as error:
            return "refused" if f"{op} " in str(error) else f"blamed another: {error}"
        except Exception as error:
            return repr(error)
        try:
            for actual, right in zip(found, self.right, strict=True):
                assert actual.dtype == right.dtype
                assert_close(actual, right, 2e-5 if right.itemsize > 2 else 4e-3)
        except AssertionError as error:
            return f"silently wrong: {error}"
        return "right"


def spoil_each(trials, faults, monkeypatch):
    """An operation gets all `faults` in the first loss that uses it, and one in each later loss.

    The first-use check has passed by then, as it does where a fault needs other strides or sizes.
    """
    outcomes, watch, seen = {}, audit._judge.watch, set()
    for trial in trials:
        for op in trial.operations():
            # To save time, the operations that are known to be healthy are not judged.
            def judge_one(operation, *given, op=op):
                return watch(operation, *given) if str(operation) == op else lambda result: None

            monkeypatch.setattr(audit._judge, "watch", judge_one)
            for fault in ["one wrong row"] if op in seen else faults:
                audit.forget()
                outcomes[trial.name, op, fault] = trial.outcome(op, FAULTS[fault])
            seen.add(op)
        monkeypatch.setattr(audit._judge, "watch", watch)
    failures = [f"{key}: {x}" for key, x in outcomes.items() if x not in ("right", "refused")]
    assert not failures, "\n".join(failures)
    refused = list(outcomes.values()).count("refused")
    print(f"{len(seen)} operations, {len(outcomes)} trials, {refused} refused")
    assert refused > len(outcomes) / 2


def test_one_wrong_row_of_each_operation(monkeypatch):
    trials = Trial("every option", "native"), Trial("plain", "portable")
    spoil_each(trials, ["one wrong row"], monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_every_fault_of_each_operation(backend, monkeypatch):
    # The chunked losses put the same operations round any backend.
    names = [x for x in LOSSES if backend == "native" or "chunked" not in x.lower()]
    spoil_each((Trial(name, backend) for name in names), FAULTS, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits(dtype, monkeypatch):
    trials = Trial("frozen head", "portable", dtype), Trial("chunked head", "native", dtype)
    spoil_each(trials, ["zeros"], monkeypatch)


@pytest.mark.sweep
def test_a_fault_that_the_first_use_check_meets_is_named():
    trial = Trial("every option", "native")
    for op in trial.operations():
        first_use.forget()
        assert trial.outcome(op, FAULTS["wrong places"]) in ("right", "refused"), op


@pytest.mark.sweep
def test_no_loss_uses_nonzero():
    for name in LOSSES:
        with audit.suspended():
            used = Trial(name, "portable").operations()
        assert not [op for op in used if "nonzero" in op or "masked_select" in op], name


def wrong_beyond(elements):
    return Fault(FAULTS["one wrong row"].spoil, lambda tensors: tensors[0].numel() > elements)


def test_a_larger_call_is_audited_again_and_a_refusal_is_not_remembered():
    small, large = random_problem(40, 8, 50), random_problem(600, 8, 500)
    with Spoiling("aten.exp_.default", wrong_beyond(200_000)):
        linear(*small, backend="portable")
        for _ in range(2):
            with pytest.raises(suregrad.BackendError, match=r"exp_.*\[600, \d+\].*detour"):
                linear(*large, backend="portable")
    assert_close(linear(*large, backend="portable"), linear(*large), 2e-5)


def test_a_kind_that_has_passed_is_not_audited_until_it_is_forgotten(monkeypatch):
    def step(tokens):
        linear(*random_problem(tokens, 8, 50), reduction="none").sum().backward()

    step(40)
    judged, watch = [], audit._judge.watch
    monkeypatch.setattr(audit._judge, "watch", lambda *given: judged.append(1) or watch(*given))
    step(41)
    assert not judged
    first_use.forget()
    step(41)
    assert judged


def test_a_backward_is_audited_even_if_the_first_forward_had_none():
    logits, target = torch.randn(9, 20, requires_grad=True), torch.arange(9)
    suregrad.token_stats(logits, target)
    with Spoiling("aten._log_softmax_backward_data.default"):
        logprob = suregrad.token_stats(logits, target).logprob
        with pytest.raises(suregrad.BackendError, match="_log_softmax_backward_data"):
            logprob.sum().backward()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_replaced_cpu_kernel_is_refused_until_it_has_a_detour():
    def for_few_rows_only(x, dim, index):
        rows = x[index]
        return rows if len(index) < 100 else rows.flip(0)

    input, weight, target = random_problem(200, 8, 50)
    loss = functools.partial(linear, input, weight, target, weight=torch.rand(50))
    right = loss()
    first_use.forget()
    with cpu_kernel("index_select", for_few_rows_only):
        with pytest.raises(suregrad.BackendError, match="index_select") as refusal:
            loss()
        with suregrad.detour(refusal.value.op, "decomposition"):
            assert loss() == right


def test_the_doctor_reports_such_a_fault_itself():
    model, (x, _, target) = nn.Linear(8, 500), random_problem(600, 8, 500)
    setup = Setup(
        model,
        lambda: linear(x, model.weight, target, linear_bias=model.bias, backend="portable"),
        adamw(model),
    )

    def too_large_if_large(x):
        x.copy_(torch.exp2(x * 1.4426950408889634))
        return x.mul_(1.5) if x.numel() > 200_000 else x

    with cpu_kernel("exp_", too_large_if_large):
        first = suregrad.diagnose(*setup).findings[0]
    assert (first.kind, first.op) == ("wrong_result", "suregrad.loss.default")


@pytest.mark.sweep
def test_an_audit_holds_only_samples_in_float64():
    """Both the head and the gradient of the logits, which is zeroed in place, are 16 MiB."""
    input, weight, target = random_problem(128, 128, 1 << 15)
    logits, target[::7] = torch.randn(128, 1 << 15, requires_grad=True), -100
    tracemalloc.start()  # it sees NumPy's arrays, and not torch's tensors
    try:
        linear(input, weight, target, backend="portable").backward()
        suregrad.cross_entropy(logits, target, backend="portable").backward()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_an_audit_of_a_chunked_head_holds_little_of_its_vocabulary():
    head = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 400_000))
    loss = suregrad.LinearCrossEntropyLoss(head, memory_budget=32 << 20)
    input, target = torch.randn(9, 8, requires_grad=True), torch.arange(9)
    tracemalloc.start()
    try:
        loss(input, target).backward()
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_kinds_tell_sizes_and_layouts_apart():
    x = torch.zeros(70, 70)
    views = [x, x.T, x[:, :66], x[1:], x[:1].expand(70, 70), x[:64], x[:40], x.double()]
    assert len(set(map(call_kinds.kind_of, views))) == len(views)
    assert call_kinds.kind_of(x) == call_kinds.kind_of(torch.ones(75, 80))


@pytest.mark.sweep
def test_an_audit_does_not_import_the_compiler():
    run_python(
        "-c",
        "import sys, torch, suregrad\n"
        "x, head = (torch.randn(n, 8, requires_grad=True) for n in (40, 300))\n"
        "for backend in ('native', 'portable'):\n"
        "    suregrad.linear_cross_entropy(x, head, torch.arange(40), backend=backend).backward()\n"
        "assert 'torch._dynamo' not in sys.modules",
    )
