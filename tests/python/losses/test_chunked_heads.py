"""What heads that are called chunk by chunk may do, and what that costs."""

import copy
import functools
import importlib.util
import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import chunked_heads
import suregrad
from fusing import assert_same_gradients
from support import assert_close, in_float64, run_python

WIDTH, VOCAB, TOKENS = 16, 101, 24
BUDGET = 32 * VOCAB * 4
SUM = nn.CrossEntropyLoss(reduction="sum")
WAYS = {
    "sum": lambda head: suregrad.LinearCrossEntropyLoss(
        head, reduction="sum", memory_budget=BUDGET
    ),
    "none": lambda head: suregrad.LinearCrossEntropyLoss(
        head, reduction="none", memory_budget=BUDGET
    ),
    "chunked": lambda head: suregrad.ChunkedLoss(head, SUM, num_chunks=6),
}
every_way = pytest.mark.parametrize("way", WAYS)


class Computed(nn.Module):
    """`formula` takes the hidden states, a weight of `shape`, and a bias."""

    def __init__(self, formula, shape, vocab):
        super().__init__()
        self.formula = formula
        self.weight = nn.Parameter(torch.randn(shape) / 4)
        self.bias = nn.Parameter(torch.randn(vocab))

    def forward(self, x):
        return self.formula(x, self.weight, self.bias)


HEADS = {
    **chunked_heads.HEADS,
    "transposed": lambda d, v: Computed(lambda x, w, b: x @ w.T + b, (v, d), v),
    "addmm": lambda d, v: Computed(lambda x, w, b: torch.addmm(b, x, w), (d, v), v),
    "dora with dropout": functools.partial(
        chunked_heads.with_adapter, kind="LoraConfig", use_dora=True, lora_dropout=1e-12
    ),
}


def is_installed(name):
    if name not in (*chunked_heads.PEFT_HEADS, "dora with dropout"):
        return True
    if importlib.util.find_spec("peft") is None:
        return False
    import peft

    return name != "trainable tokens" or hasattr(peft, "TrainableTokensConfig")


def can_avoid_copies(name):
    """An old PEFT's DoRA has no step at which its merged weight could be left out."""
    if not is_installed(name) or "dora" not in name:
        return is_installed(name)
    from peft.tuners.lora.dora import DoraLinearLayer

    return hasattr(DoraLinearLayer, "get_lora_weight")


def head_named(name, available=is_installed):
    if not available(name):
        pytest.skip("peft is missing or too old")
    return HEADS[name](WIDTH, VOCAB)


def batch(tokens=TOKENS):
    return torch.randn(tokens, WIDTH, requires_grad=True), torch.randint(VOCAB, (tokens,))


def trained(hidden, head):
    return [hidden, *(x for x in head.parameters() if x.requires_grad)]


def check_head(head, way, upstream=-2.0):
    (hidden, target), exact = batch(), copy.deepcopy(head).double()
    loss, wide = WAYS[way](head)(hidden, target).sum(), in_float64(hidden)
    expected = SUM(exact(wide), target)
    assert_close(loss, expected, 2e-5)
    (upstream * loss).backward()
    (upstream * expected).backward()
    assert_same_gradients(*([x.grad for x in trained(*p)] for p in ((hidden, head), (wide, exact))))


class Allocations(TorchDispatchMode):
    """The number of elements of each new tensor."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not any(x.alias_info for x in op._schema.returns):
            self.sizes += [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


# ---- Results -------------------------------------------------------------------------------------


@every_way
@pytest.mark.parametrize("name", HEADS)
def test_gradients(name, way):
    check_head(head_named(name), way)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: upstream.clamp(-0.1, 0.1))


def with_a_hook(logits):
    logits.register_hook(lambda upstream: upstream.clamp(-0.1, 0.1))
    return logits


FORMULAS = {
    "clipped gradient": lambda *x: Clipped.apply(F.linear(*x)),
    "hook": lambda *x: with_a_hook(F.linear(*x)),
    "checkpoint": lambda *x: checkpoint(lambda *y: F.linear(*y).tanh(), *x, use_reentrant=False),
    "reentrant": lambda *x: checkpoint(F.linear, *x, use_reentrant=True),
    "weight used twice": lambda x, w, b: F.linear(x, w, b) / w.norm(dim=1),
    "computed bias": lambda x, w, b: F.linear(x, w, b.tanh()),
    "detached weight": lambda x, w, b: F.linear(x, w.detach()) + x.mm(w.t()) + b,
    "transposed twice": lambda x, w, b: F.linear(input=x, weight=w.mT.transpose(0, -1), bias=b),
    "weight first": lambda x, w, b: (w @ x.T).T + b,
    "in a list": lambda x, w, b: F.linear(x, torch.cat([w[:1], w[1:]]), b),
    "vmap": lambda x, w, b: torch.vmap(lambda row: F.linear(row, w, b))(x),
}


@every_way
@pytest.mark.parametrize("upstream", [1.0, 5.0])
@pytest.mark.parametrize("name", FORMULAS)
def test_whatever_a_head_does_with_its_weight(name, way, upstream):
    refused = name == "vmap" and torch.__version__ < "2.5"  # as under an activation checkpoint
    with pytest.raises(RuntimeError, match="saved tensor hooks") if refused else nullcontext():
        check_head(Computed(FORMULAS[name], (VOCAB, WIDTH), VOCAB), way, upstream)


@every_way
def test_a_head_that_overwrites_its_input(way):
    head, (hidden, target) = nn.Linear(WIDTH, VOCAB), batch()
    wide, before = in_float64(hidden), hidden.detach().clone()
    WAYS[way](lambda x: head(x.mul_(2)))(hidden, target).sum().backward()
    SUM(copy.deepcopy(head).double()(2 * wide), target).backward()
    assert torch.equal(hidden, before)
    assert_close(hidden.grad, wide.grad, 2e-5)


@every_way
def test_a_compiled_head(way):
    torch.compiler.reset()
    head = HEADS["norm and linear"](WIDTH, VOCAB)
    (hidden, target), exact = batch(), copy.deepcopy(head).double()
    (2 * WAYS[way](torch.compile(head, backend="aot_eager"))(hidden, target).sum()).backward()
    (2 * SUM(exact(wide := in_float64(hidden)), target)).backward()
    assert_same_gradients(*([x.grad for x in trained(*p)] for p in ((hidden, head), (wide, exact))))


@every_way
@pytest.mark.parametrize("seen", [True, False], ids=["by torch", "by a Function"])
def test_captured_tensors_get_their_gradients_and_run_their_hooks_once(way, seen):
    def gradients(dtype, loss_of):
        torch.manual_seed(0)
        hidden, target = batch()
        weight, log_scale = torch.randn(VOCAB, WIDTH), torch.tensor(-1.0)
        leaves = [x.detach().to(dtype).requires_grad_() for x in (hidden, weight, log_scale)]
        hidden, weight, log_scale = leaves
        weight.register_hook(lambda gradient: 2 * gradient)
        scale = log_scale.exp()

        class Passed(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, upstream: upstream)

        def head(x):
            return x @ weight.T * (scale if seen else Passed.apply(scale))

        return torch.autograd.grad(loss_of(head, hidden * scale, target).sum(), leaves)

    found = gradients(torch.float32, lambda head, *batch: WAYS[way](head)(*batch))
    assert_same_gradients(found, gradients(torch.float64, lambda head, x, y: SUM(head(x), y)))


def test_a_tensor_that_outlives_its_chunk_cannot_lose_its_gradient():
    head, kept = nn.Linear(WIDTH, VOCAB), []

    def keeping(x):
        kept.append(head.bias.sum())
        return head(x)

    loss = WAYS["chunked"](keeping)(*batch())
    with pytest.raises(RuntimeError, match="computed for one chunk and then kept"):
        (loss + kept[-1]).backward()


def test_probabilities_that_are_strided_shifted_and_trained():
    head, hidden = (
        HEADS["norm and linear"](WIDTH, VOCAB),
        torch.randn(3, 5, WIDTH, requires_grad=True),
    )
    target, exact = torch.rand(3, 6, VOCAB, requires_grad=True), copy.deepcopy(head).double()
    wide = in_float64(hidden), in_float64(target)
    loss = suregrad.LinearCrossEntropyLoss(head, shift=1, memory_budget=BUDGET)
    loss(hidden, target[:, 1:]).backward()
    F.cross_entropy(exact(wide[0])[:, :-1].mT, wide[1][:, 2:].mT).backward()
    assert_same_gradients([hidden.grad, target.grad], [x.grad for x in wide])


def test_labels_are_checked_against_the_logits_and_not_the_weights():
    layer, (hidden, target) = nn.Linear(WIDTH, VOCAB), batch()
    doubled, cut = (
        WAYS["sum"](lambda x: layer(x).repeat(1, 2)),
        WAYS["sum"](lambda x: layer(x)[:, :9]),
    )
    assert_close(doubled(hidden, target + VOCAB), SUM(layer(hidden).repeat(1, 2), target), 1e-6)
    with pytest.raises(IndexError, match=r"target\[20\] is 9, but the vocabulary has 9 entries"):
        cut(hidden, torch.zeros(TOKENS).long().index_fill(0, torch.tensor(20), 9))
    with pytest.raises(TypeError, match="the head gives 9 logits"):
        cut(hidden, torch.rand(TOKENS, VOCAB))
    with pytest.raises(ValueError, match=f"least that would do is {16 * VOCAB}"):
        suregrad.LinearCrossEntropyLoss(nn.Sequential(layer), memory_budget=99)(hidden, target)


@pytest.mark.parametrize("fused_teacher", [False, True])
def test_distilling_into_a_fused_head_builds_no_more_than_a_chunk(fused_teacher):
    head, teacher, (hidden, _) = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, VOCAB), batch()
    exact, wide = [copy.deepcopy(x).double() for x in (head, teacher)], in_float64(hidden)
    for each in (head, teacher)[: 1 + fused_teacher]:
        suregrad.fuse(each, head="", strict=True)

    def divergence(logits, teacher_hidden, teacher=teacher):
        wanted = teacher(teacher_hidden).detach().softmax(-1)
        return F.kl_div(logits.log_softmax(-1), wanted, reduction="sum")

    loss = suregrad.ChunkedLoss(head, divergence)(hidden, hidden.detach())
    loss.backward(retain_graph=True)
    loss.backward()
    (2 * divergence(exact[0](wide), wide.detach(), exact[1])).backward()
    assert_same_gradients([hidden.grad, head.weight.grad], [wide.grad, exact[0].weight.grad])
    assert teacher.weight.grad is None
    assert [suregrad.fusion_report(x).calls for x in (head, teacher)] == [1, fused_teacher]


ROUTES = {
    "the module": lambda model: model[1],
    "a module around it": lambda model: nn.Sequential(nn.Tanh(), model[1]),
    "a function": lambda model: lambda x: model[1](x) / 2,
    "its weight": lambda model: lambda x: F.linear(x, model[1].weight),
}


@every_way
@pytest.mark.parametrize(
    ("name", "route"),
    [(name, route) for name in ("low rank", "int8", "dora") for route in list(ROUTES)[:3]]
    + [("linear", route) for route in ROUTES],
)
def test_each_loss_on_a_fused_head_counts_once_and_nothing_warns(name, route, way):
    head = nn.Linear(WIDTH, VOCAB) if name == "linear" else head_named(name)
    model = suregrad.fuse(nn.Sequential(nn.Linear(WIDTH, WIDTH), head), head="1")
    bystander = suregrad.fuse(nn.Linear(WIDTH, VOCAB), head="")
    loss, (hidden, target) = WAYS[way](ROUTES[route](model)), batch(8)
    if (name, route) == ("linear", "the module"):
        loss.memory_budget = None  # the kernels need more
    optimizer = torch.optim.SGD(trained(hidden, model)[1:], 0.01)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            optimizer.zero_grad()
            loss(model[0](hidden), target).sum().backward()
            optimizer.step()
    assert suregrad.fusion_report(model) == suregrad.FusionReport(head="1", calls=2)
    assert suregrad.fusion_report(bystander).calls == 0


@every_way
def test_the_doctor_finds_nothing_wrong(way):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), HEADS["low rank"](WIDTH, VOCAB))
    loss, (hidden, target) = WAYS[way](model[1]), batch(8)
    optimizer = torch.optim.SGD(trained(hidden, model)[1:], 0.01)
    report = suregrad.diagnose(
        model, lambda: loss(model[0](hidden.detach()), target).sum(), optimizer
    )
    assert report.ok
    assert not report.findings


# ---- State ---------------------------------------------------------------------------------------


class Counting(nn.Module):
    """Its output depends on how many calls and tokens it has seen, and on its own generator."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(WIDTH, VOCAB), 0
        self.register_buffer("tokens", torch.zeros(()))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.tokens += len(x)
        noise = torch.rand(x.shape, generator=self.generator)
        return self.linear(
            F.dropout(x, 0.5, self.training) * noise * self.tokens.item() / self.calls
        )


@pytest.mark.parametrize("way", ["sum", "chunked"])
def test_a_sum_calls_the_head_on_each_token_once(way):
    head, (hidden, target), seen = Counting(), batch(), []
    head.register_forward_hook(lambda module, args, output: seen.append(args[0].detach()))
    (3 * WAYS[way](head)(hidden, target)).backward()
    assert len(seen) > 1
    assert torch.equal(torch.cat(seen), hidden)


@every_way
@pytest.mark.parametrize("captures", [False, True])
def test_a_repeated_chunk_finds_the_state_as_it_was_and_leaves_it_alone(way, captures):
    head, (hidden, target), outputs = Counting(), batch(), {}
    one = torch.ones((), requires_grad=True)

    def record(module, args, output):
        outputs.setdefault(args[0][0, 0].item(), []).append(output.detach())
        return output * Clipped.apply(one) if captures else output

    head.register_forward_hook(record)
    loss = WAYS[way](head)(hidden, target).sum()
    head.eval()
    loss.backward(retain_graph=True)
    loss.backward()
    assert (head.tokens, head.calls, head.training) == (TOKENS, len(outputs), False)
    for first, *repeats in outputs.values():
        assert repeats
        assert all(torch.equal(first, x) for x in repeats)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.heads = nn.Embedding(VOCAB, WIDTH), nn.ModuleList([Counting(), Counting()])

    def unembed(self, x):
        return self.heads[1](x) / 2


FUNCTIONS = {
    "closure": lambda model: lambda x: model.heads[1](x),
    "default": lambda model: lambda x, head=model.heads[1]: head(x),
    "global": lambda model: eval("lambda x: model.unembed(x)", {"model": model}),
    "method": lambda model: model.unembed,
    "partial": lambda model: functools.partial(Model.unembed, model),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_head_that_a_function_calls_sees_each_token_once_too(name):
    model = Model()
    WAYS["none"](FUNCTIONS[name](model))(*batch()).sum().backward()
    assert [x.tokens for x in model.heads] == [0, TOKENS]


def test_a_spectral_norm_takes_one_step_for_all_chunks():
    check_head(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, VOCAB)), "chunked")


# ---- Cost ----------------------------------------------------------------------------------------


def allocations(head, way, tokens, probabilities=False):
    hidden, target = batch(tokens)
    target = torch.rand(tokens, VOCAB, requires_grad=True) if probabilities else target
    loss = WAYS[way](head)
    loss.num_chunks = tokens // 4
    with Allocations() as made:
        loss(hidden, target).sum().backward()
    return made.sizes


@every_way
@pytest.mark.parametrize("name", [x for x in HEADS if x != "int8"])  # only if it is large
def test_no_chunk_makes_a_tensor_of_the_weights_size(name, way):
    head = head_named(name, can_avoid_copies)
    few, many = (allocations(head, way, n).count(VOCAB * WIDTH) for n in (8, 32))
    assert many <= few


@every_way
@pytest.mark.parametrize("probabilities", [False, True])
def test_the_work_is_linear_in_the_tokens(way, probabilities):
    head = HEADS["low rank"](WIDTH, VOCAB)
    allocations(head, way, 4, probabilities)  # the backend's first use checks it
    few, many = (sum(allocations(head, way, n, probabilities)) for n in (16, 160))
    assert many <= 11 * few


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_the_peak_memory_is_within_the_bound(everything):
    cases = [("norm and linear", "mean"), ("low rank", "none"), ("int8", "ChunkedLoss")]
    if everything:
        names = filter(can_avoid_copies, chunked_heads.HEADS)
        cases = [(name, way) for name in names for way in chunked_heads.WAYS]
    shape = chunked_heads.LARGE_VOCABULARY._replace(tokens=30)
    code = (
        "import json; from chunked_heads import Shape, extra_bytes\n"
        f"print(json.dumps([extra_bytes(*case, {shape}) for case in {cases}]))"
    )
    peaks = json.loads(run_python("-c", code, cwd=Path(chunked_heads.__file__).parent).stdout)
    if None in peaks:
        pytest.skip("this system cannot reset a process's peak memory")
    pairs = zip(cases, peaks, strict=True)
    assert not {case: peak >> 20 for case, peak in pairs if not peak <= shape.bound}
