"""What can be done with deferred logits: the same as with real ones."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import suregrad
from fusing import (
    LABELS,
    TOKENS,
    Doubling,
    Plain,
    V,
    check_fused,
    flat_loss,
    fused_copy,
)
from setups import weighted_answer_loss

SAFE, LIVE = LABELS.clamp(min=0), LABELS != -100
WEIGHTS, CLASSES = torch.linspace(0.5, 3, 21).view(3, 7), torch.linspace(0.2, 2, V)
Warns = suregrad.LogitsMaterializedWarning


def smoothed(z):
    logs = -F.log_softmax(z, dim=-1)
    nll, sums = logs.gather(dim=-1, index=SAFE[..., None]), logs.sum(-1, keepdim=True)
    return (0.9 * nll.masked_fill_(~LIVE[..., None], 0) + 0.1 * sums / V).mean()


FUSED = {
    "weighted": lambda z: weighted_answer_loss(z, LABELS, WEIGHTS),
    "manual": lambda z: (
        z[:, :-1].log_softmax(-1).gather(-1, SAFE[:, 1:, None])[..., 0] * WEIGHTS[:, 1:]
    ).sum(),
    "transposed": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS, label_smoothing=0.1),
    "permuted": lambda z: F.cross_entropy(z.permute(1, 2, 0), LABELS.T, reduction="sum"),
    "module": lambda z: nn.CrossEntropyLoss(CLASSES.to(z.dtype))(z.flatten(0, 1), LABELS.flatten()),
    "keywords": lambda z: F.cross_entropy(input=z.mT, target=SAFE, ignore_index=0),
    "nll_loss": lambda z: F.nll_loss(F.log_softmax(z.view(-1, V), -1), LABELS.view(-1)),
    "logsumexp": lambda z: flat_loss(z) + torch.logsumexp(z, dim=-1, keepdim=True).square().mean(),
    "gather less logsumexp": lambda z: (
        z.gather(2, SAFE[..., None])[..., 0] - z.logsumexp(-1)
    ).sum(),
    "accuracy": lambda z: flat_loss(z) * (z.detach().argmax(-1) * WEIGHTS).sum(),
    "row mask": lambda z: F.cross_entropy(z[LIVE], LABELS[LIVE]),
    "repeated rows": lambda z: F.cross_entropy(z[[0, 0, 2], torch.tensor([1, 1, 6])], SAFE[0, :3]),
    "one row": lambda z: F.cross_entropy(z[1, -1], SAFE[0, 0]),
    "row by row": lambda z: sum(F.cross_entropy(row, y) for row, y in zip(z, LABELS, strict=True)),
    "chunks": lambda z: sum(
        F.cross_entropy(x.mT, y) for x, y in zip(z.chunk(2, 1), LABELS.chunk(2, 1), strict=True)
    ),
    "softcap": lambda z: flat_loss(-0.7 * torch.tanh(z * 3 / 0.7)),
    "two softcaps": lambda z: flat_loss(2 * (3 * z.tanh()).tanh()),
    "scale of 0": lambda z: flat_loss(z * 0) + flat_loss(z / torch.tensor(2.0)),
    "bias": lambda z: flat_loss(z + CLASSES[None]),
    "unpadded": lambda z: F.cross_entropy(z[..., :20].mT, SAFE.clamp(max=19)),
    "label smoother": smoothed,
    "label smoother with a softcap": lambda z: smoothed(z.tanh() * 2),
    "ours": lambda z: suregrad.cross_entropy(
        z.mT * 2, LABELS, token_weight=WEIGHTS, softcap=1.5, z_loss=0.1
    ),
    "ours after a softcap": lambda z: suregrad.CrossEntropyLoss(softcap=1.5, logit_scale=2)(
        z.tanh().mT, LABELS, divisor=3
    ),
    "z-loss of log-probabilities": lambda z: suregrad.cross_entropy(
        z.log_softmax(-1).mT, LABELS, z_loss=1.0
    ),
    "probabilities": lambda z: F.cross_entropy(z[0], CLASSES.expand(7, V).to(z.dtype)),
    "probabilities after a bias": lambda z: F.cross_entropy(
        (z + CLASSES).mT, CLASSES[:, None].expand(3, V, 7).to(z.dtype)
    ),
    "a scale for each token": lambda z: suregrad.cross_entropy(z.mT, LABELS, logit_scale=WEIGHTS),
    "sums of all": lambda z: z[LABELS >= 0].mean() + z.tanh().sum() + z[1].nansum(),
    "numpy's names": lambda z: (z.logsumexp(axis=-1) * z.argmax(axis=-1)).sum(),
    "softmax": lambda z: z.softmax(-1).square().sum(),
    "their type": lambda z: flat_loss(z, weight=CLASSES.to(z)) * WEIGHTS.type_as(z).sum(),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("trained", ["all", "embed", "output"])
def test_without_building_them(name, trained):
    model = Plain()
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(trained == "all" or key.startswith(trained))
    check_fused(model, lambda m: FUSED[name](m(TOKENS)))


@pytest.mark.parametrize("name", ["bias", "two softcaps", "unpadded"])
def test_in_many_chunks(name):
    model = Plain()
    check_fused(model, lambda m: FUSED[name](m(TOKENS)), fused_copy(model, memory_budget=1000))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["weighted", "manual", "logsumexp", "label smoother", "bias"])
def test_in_bfloat16(name, autocast):
    rounded = Plain().bfloat16()
    model = copy.deepcopy(rounded).float() if autocast else rounded

    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            logits = model(TOKENS)
        return FUSED[name](logits if logits.dtype == torch.float64 else logits.float())

    check_fused(model, loss_of, tolerance=0.02)


def test_dtypes_are_those_of_stock():
    model = Plain().bfloat16()
    for autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            for name in ("transposed", "manual", "logsumexp", "nll_loss"):
                assert (
                    FUSED[name](fused_copy(model)(TOKENS)).dtype == FUSED[name](model(TOKENS)).dtype
                )


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Cloning(Reversing):
    forward = staticmethod(lambda ctx, x: x.clone())


class Squaring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


class Overwriting(Doubling):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def written_through_a_view(z):
    earlier, part = z * 2, z[:, 1:]
    part[..., 3] = 5.0
    return flat_loss(z) + flat_loss(earlier)


def with_a_hook(z):
    wider = z * 2
    z.register_hook(lambda gradient: 3 * gradient)
    return flat_loss(wider)


def scaled_in_place_then_foreign(z):
    z.mul_(3)
    return flat_loss(Doubling.apply(z))


def view_written_then_foreign(z):
    other = z[1:]
    z[:, 2:].mul_(3)
    return flat_loss(Doubling.apply(z)) + other.sum()


BUILT = {
    "a view written, then foreign": view_written_then_foreign,
    "cumsum": lambda z: flat_loss(z) + z.cumsum(1).mean(),
    "over tokens": lambda z: z.logsumexp(1).sum(),
    "mixing view": lambda z: F.cross_entropy(z.view(3, V, 7), LABELS),
    "cat": lambda z: torch.cat([z, z * 2]).square().mean(),
    "view": written_through_a_view,
    "hook": with_a_hook,
    "in place, then foreign": scaled_in_place_then_foreign,
    "reentrant checkpoint": lambda z: checkpoint(flat_loss, z, use_reentrant=True),
    **{
        f.__name__: lambda z, f=f: flat_loss(f.apply(z * 2))
        for f in (Doubling, Reversing, Cloning, Squaring, Overwriting)
    },
}


@pytest.mark.parametrize("name", BUILT)
def test_anything_else_builds_them_and_says_so(name):
    model = Plain()
    with pytest.warns(Warns) as caught:
        check_fused(model, lambda m: BUILT[name](m(TOKENS)), fused_copy(model, strict=False))
    assert sum(each.category is Warns for each in caught) == 1
    with pytest.raises(RuntimeError, match="strict=True"):
        BUILT[name](fused_copy(model)(TOKENS))


def checkpointed(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


def test_a_checkpoint_around_the_model():
    check_fused(Plain(), lambda m: flat_loss(checkpointed(m, TOKENS)))
    check_fused(Plain(), lambda m: checkpointed(lambda: flat_loss(m(TOKENS))))


CHECKPOINTED = {
    "loss": lambda z: checkpointed(flat_loss, z),
    "built later": lambda z: checkpointed(flat_loss, z) + z.cumsum(1).mean(),
    "entropy": lambda z: checkpointed(lambda: (z.log_softmax(-1) * z.softmax(-1)).sum()),
    "chunks": lambda z: sum(checkpointed(lambda x: x.exp().sum(), x) for x in z.chunk(3)),
}


@pytest.mark.filterwarnings("ignore::suregrad.LogitsMaterializedWarning")
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoint_that_takes_them_from_outside(name):
    def check():
        model = Plain()
        check_fused(model, lambda m: CHECKPOINTED[name](m(TOKENS)), fused_copy(model, strict=False))

    if name in ("loss", "entropy") or hasattr(
        torch._C._autograd, "_top_saved_tensors_default_hooks"
    ):
        check()
    else:  # this torch does not tell that a checkpoint is running
        with pytest.raises(torch.utils.checkpoint.CheckpointError):
            check()


def test_they_cross_into_and_out_of_inference_mode():
    def loss_of(model):
        logits = model(TOKENS)
        with torch.inference_mode():
            guide = model(TOKENS.flip(0))
            measure = flat_loss(logits + CLASSES) + logits[:, 1:].tanh().argmax(-1).sum()
        return flat_loss(guide + logits) * measure.item()

    check_fused(Plain(), loss_of)


def test_a_head_that_is_thawed_before_the_loss_gets_no_gradient():
    def loss_of(model):
        model.output.requires_grad_(False)
        logits = model(TOKENS)
        model.output.requires_grad_(True)
        return flat_loss(logits)

    check_fused(Plain(), loss_of)


@pytest.mark.filterwarnings("ignore::suregrad.LogitsMaterializedWarning")
@pytest.mark.parametrize("thawed", [False, True])
@pytest.mark.parametrize("name", ["transposed", "manual", "bias", "softmax", "cumsum", "Doubling"])
def test_a_head_that_is_frozen_after_its_call(name, thawed):
    def loss_of(model):
        logits = model(TOKENS)
        model.output.requires_grad_(False)
        loss = (FUSED | BUILT)[name](logits)
        model.output.requires_grad_(thawed)
        return loss

    model = Plain()
    check_fused(model, loss_of, fused_copy(model, strict=name in FUSED))


@pytest.mark.filterwarnings("ignore::suregrad.LogitsMaterializedWarning")
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), FUSED["bias"], lambda z: z[0, 0].exp()])
def test_reading_them_under_autocast_does_not_cut_the_head_off(read):
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(TOKENS)
            with torch.no_grad():
                read(logits)
            return logits.cumsum(1).square().sum()

    model = Plain()
    check_fused(model, loss_of, fused_copy(model, strict=False), exact=torch.float32)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_backward_hook_on_the_head_runs():
    model = Plain()
    model.output.register_backward_hook(
        lambda module, gradients, _: tuple(x if x is None else 2 * x for x in gradients)
    )
    with pytest.warns(Warns, match="backward hook"):
        check_fused(model, lambda m: flat_loss(m(TOKENS)), fused_copy(model, strict=False))


def test_batches_of_other_lengths_do_not_repeat_the_warning():
    model = fused_copy(Plain(), strict=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", Warns)
        for length in (7, 5, 6):
            model(TOKENS[:, :length]).cumsum(1)
    assert [each.category for each in caught].count(Warns) == 1


def test_the_warning_names_the_operation_and_the_line():
    with pytest.warns(Warns, match=r"cumsum needs the real logits, \[3, 7, 23\]") as caught:
        fused_copy(Plain(), strict=False)(TOKENS).cumsum(1)
    assert caught[0].filename == __file__
