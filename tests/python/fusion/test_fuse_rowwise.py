"""Whatever treats each token by itself runs on a kernel or in chunks, and builds nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

import suregrad
from fusing import LogitRows, Plain, assert_same_gradients, fused_copy, kernel_calls
from support import assert_close
from suregrad.fusion import calls

V, BATCH, TIME = 1009, 3, 50
BUDGET = 1 << 19  # the logits take 591 KiB
TOKENS = torch.arange(BATCH * TIME).view(BATCH, TIME) * 37 % V
LABELS, FLAT = TOKENS.flip(1), torch.arange(BATCH * TIME)
LIVE, BANNED = TOKENS % 3 > 0, torch.arange(V) % 7 == 0
_RANDOM = torch.Generator().manual_seed(0)
TEACHER = torch.randn(BATCH, TIME, V, generator=_RANDOM).log_softmax(-1)
CHANCES = TEACHER.exp()
TABLE = torch.randn(V, 4, generator=_RANDOM)
TEMPERATURES = torch.rand(BATCH, 1, 1, generator=_RANDOM) + 0.5


def loss(z):
    return F.cross_entropy(z.flatten(0, 1), LABELS.flatten(), reduction="none")


def divided_in_place(z):
    z.div_(0.7)
    z /= TEMPERATURES
    return loss(z)


def with_banned_entries(z):
    z[..., BANNED] = -torch.inf
    z[:, 0] = 0.5
    return z.softmax(-1).square().sum(-1)


def top_k_filtered(z):
    z = z.masked_fill(z < z.topk(5).values[..., -1:], -torch.inf)
    return z.logsumexp(-1), z.isfinite().sum(-1)


def top_p_filtered(z):
    ordered, order = z.sort(-1, descending=True)
    dropped = (ordered.softmax(-1).cumsum(-1) > 0.02).scatter(-1, order[..., :1] * 0, False)
    return z.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf).logsumexp(-1)


ON_KERNELS = {
    "max": lambda z: z.max(-1),
    "argmax": lambda z: z.argmax(-1, keepdim=True),
    "topk": lambda z: z.topk(5),
    "topk of log-probabilities": lambda z: (z / 2).log_softmax(-1).topk(3).values,
    "entropy": lambda z: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "entropy by logsumexp": lambda z: z.logsumexp(-1) - (F.softmax(z, -1) * z).sum(-1),
    "take_along_dim": lambda z: z.log_softmax(-1).take_along_dim(LABELS[..., None], -1),
    "arange and labels": lambda z: z.view(-1, V).log_softmax(-1)[FLAT, LABELS.flatten()],
    "several entries": lambda z: z.log_softmax(-1).gather(-1, torch.stack([LABELS, TOKENS], -1)),
    "scaled in place": lambda z: loss(z.div_(0.7)),
    "token_stats": lambda z: suregrad.token_stats(z / 2, LABELS.masked_fill(~LIVE, -100), shift=1),
}
IN_CHUNKS = {
    "mean": lambda z: z.mean(-1),
    "min": lambda z: z.min(-1),
    "std": lambda z: z.std(-1),
    "norm": lambda z: z.norm(dim=-1),
    "rank": lambda z: (z > z.gather(-1, LABELS[..., None])).sum(-1),
    "Categorical": lambda z: Categorical(logits=z).log_prob(LABELS),
    "Categorical's entropy": lambda z: Categorical(logits=z).entropy(),
    "kl_div": lambda z: F.kl_div(z.log_softmax(-1), TEACHER.to(z), None, None, "batchmean", True),
    "kl_div from them": lambda z: F.kl_div(TEACHER.to(z), z.softmax(-1), reduction="none").sum(-1),
    "mse_loss": lambda z: F.mse_loss(z, TEACHER.to(z)),
    "binary": lambda z: F.binary_cross_entropy_with_logits(z, CHANCES.to(z)),
    "soft embedding": lambda z: z.softmax(-1) @ TABLE.to(z),
    "layer_norm": lambda z: F.layer_norm(z, (V,)).amax(-1),
    "a temperature a sample": divided_in_place,
    "banned entries": with_banned_entries,
    "top-k filter": top_k_filtered,
    "top-p filter": top_p_filtered,
    "vocabulary first": lambda z: z.permute(2, 0, 1).sigmoid().sum(0),
    "over everything": lambda z: (z.max(), z.var(), z.abs().mean((1, 2)), z.isfinite().all()),
    "a mixture": lambda z: torch.stack([z.log_softmax(-1), TEACHER.to(z)]).logsumexp(dim=0).sum(-1),
    "neighbours": lambda z: (z[:, 1:] - z[:, :-1]).square().mean(-1),
    "token_stats after a mask": lambda z: suregrad.token_stats(z.masked_fill(BANNED, -9), LABELS),
}
READS = ON_KERNELS | IN_CHUNKS


def results_of(model, read):
    """And their gradients, for uneven upstream ones."""
    results = read(model(TOKENS))
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if trained := [x.flatten() for x in results if x.requires_grad]:
        sum((x * torch.linspace(1, 2, len(x))).sum() for x in trained).backward()
    return results, [x.grad for x in model.parameters()]


def check_read(model, read):
    """Returns the kernels' calls, and the most rows of logits that existed at once."""
    fused = fused_copy(model, memory_budget=BUDGET)
    with kernel_calls() as kernels, LogitRows(V) as rows:
        results, gradients = results_of(fused, read)
    expected, expected_gradients = results_of(copy.deepcopy(model).double(), read)
    for mine, right in zip(results, expected, strict=True):
        assert type(mine) is torch.Tensor
        assert mine.requires_grad == right.requires_grad
        assert_close(mine, right, 2e-5 * right.is_floating_point())
    if expected_gradients[0] is not None:
        assert_same_gradients(gradients, expected_gradients)
    report = suregrad.fusion_report(fused)
    assert (report.calls, report.built) == (1, [])
    return kernels, max(rows.made)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_the_logits_are_never_whole(name, mode, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_COPIED", V)  # or else the teacher's would count as ours
    model = Plain(V)
    with mode():
        kernels, rows = check_read(model, READS[name])
    if name in ON_KERNELS:
        assert kernels
        assert rows <= 1
    else:
        assert 0 < rows <= BUDGET // (4 * V) // 4


@pytest.mark.parametrize(
    ("read", "rows"),
    [
        (lambda z: z[0, -1, [5, 9]], 1),
        (lambda z: z[:, -1].softmax(-1)[:, [5, 9]], BATCH),
        (lambda z: z[:, -1].cumsum(0).sum(-1), BATCH),
        (lambda z: z[[0, 2], [7, 3]].exp().sum(-1), 2),
        (lambda z: z[..., 5] - z[..., 9], BATCH * TIME),
        (lambda z: z.gather(-1, LABELS[..., None]), 1),
    ],
)
def test_choosing_rows_computes_only_those(read, rows):
    assert check_read(Plain(V), read)[1] <= rows


def test_a_temperature_that_is_learnt():
    model = Plain(V)
    model.temperature = nn.Parameter(torch.tensor(0.7))
    model.register_forward_hook(lambda module, inputs, z: z / module.temperature)
    assert check_read(model, loss)[1] < BATCH * TIME // 4


def test_accuracy_in_bfloat16_breaks_ties_as_torch_does():
    model = Plain(V).bfloat16()
    model.output.weight.data[500:] = model.output.weight.data[: V - 500] * 1.002
    with torch.no_grad(), LogitRows(V) as rows:
        found = fused_copy(model, memory_budget=BUDGET)(TOKENS).argmax(-1)
    assert torch.equal(found, model(TOKENS).argmax(-1))
    assert max(rows.made) < BATCH * TIME // 4


def test_a_raw_logit_keeps_its_precision_beside_a_large_one():
    model = Plain(V)
    model.output.bias.data[V - 1] = 1e5
    found = fused_copy(model)(TOKENS).gather(-1, LABELS[..., None] % 900)
    assert_close(found, model.double()(TOKENS).gather(-1, LABELS[..., None] % 900), 2e-6)


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("read", [torch.logsumexp, torch.amax, torch.argmax])
def test_rows_that_are_not_finite(read, value):
    model = Plain(V)
    model.output.bias.data.fill_(value)
    found, expected = (read(m(TOKENS), -1) for m in (fused_copy(model), model))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_token_stats_of_any_logits_are_those_of_the_hidden_states():
    model, options = Plain(V), {"shift": 1, "logit_scale": TEMPERATURES[..., 0], "softcap": 2.0}
    labels, hidden = LABELS.masked_fill(~LIVE, -100), model.embed(TOKENS).tanh()
    head = {"linear_weight": model.output.weight, "linear_bias": model.output.bias}
    expected = suregrad.token_stats(hidden, target=labels, **head, **options)
    for each in (model, fused_copy(model)):
        found = suregrad.token_stats(each(TOKENS), labels, **options)
        assert isinstance(found, suregrad.TokenStats)
        for mine, right in zip(found, expected, strict=True):
            assert_close(mine, right, 2e-6)
    with pytest.raises(IndexError, match=str(V)):
        suregrad.token_stats(fused_copy(model)(TOKENS).sigmoid(), torch.full_like(LABELS, V))


@pytest.mark.parametrize(
    "read", [lambda z: z.gather(-1, LABELS[..., None] + V), lambda z: z[0, 0, V]]
)
def test_an_index_out_of_range_raises(read):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        read(fused_copy(Plain(V))(TOKENS))


@pytest.mark.parametrize("dim", [0, 2, -1])
@pytest.mark.parametrize(
    ("reduce", "keepdim"), [(torch.mean, False), (torch.Tensor.sum, True), (torch.amax, False)]
)
def test_a_stack_that_is_reduced_at_once(reduce, keepdim, dim):
    def read(z):
        live = z.transpose(0, 1)[5:]
        parts = [live.tanh(), CHANCES[0, 0].to(z).expand(live.shape), live.flip(0)]
        reduced = reduce(torch.stack(parts, dim), dim, keepdim)
        return (reduced.squeeze(dim) if keepdim else reduced).square().sum(-1)

    assert check_read(Plain(V), read)[1] < BATCH * TIME // 4


def test_a_stack_that_is_read_in_another_way_is_built():
    def read(z):
        return torch.stack([z, 2 * z], 1).cumsum(1).sum(-1)

    model = Plain(V)
    with pytest.warns(suregrad.LogitsMaterializedWarning, match="stack"):
        found, gradients = results_of(fused_copy(model, strict=False), read)
    expected, expected_gradients = results_of(model, read)
    assert_close(found[0], expected[0], 2e-6)
    assert_same_gradients(gradients, expected_gradients)


def test_a_stack_has_its_values_for_code_that_skips_python():
    model = Plain(V)
    found, expected = (torch.stack([z, -z], 2) for z in (fused_copy(model)(TOKENS), model(TOKENS)))
    assert_close(found.node.expression.values(), expected, 2e-6)


def test_a_student_and_a_teacher_that_are_both_fused():
    student, teacher = Plain(V), Plain(V).requires_grad_(False)

    def divergence(guide):
        return lambda z: F.kl_div(z.log_softmax(-1), guide(z).softmax(-1), reduction="sum")

    fused_teacher = fused_copy(teacher, memory_budget=BUDGET)
    read = divergence(lambda z: (teacher.double() if z.itemsize == 8 else fused_teacher)(TOKENS))
    assert check_read(student, read)[1] < BATCH * TIME // 4
    with torch.no_grad():
        guide = fused_teacher(TOKENS)
    with pytest.raises(RuntimeError, match="strict=True"):
        torch.sub(guide, fused_copy(student)(TOKENS)).cumsum(1)
