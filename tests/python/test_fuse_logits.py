"""What can be done with deferred logits: the same as with real ones."""

import copy
import io
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import suregrad
from fusing import Plain, assert_same_gradients, check_fused, fused_copy, outcome
from setups import weighted_answer_loss
from support import assert_close

V = 23
TOKENS = torch.arange(3 * 7).view(3, 7) * 5 % V
LABELS = TOKENS.flip(1).masked_fill(TOKENS % 4 == 0, -100)
SAFE, LIVE = LABELS.clamp(min=0), LABELS != -100
WEIGHTS, CLASSES = torch.linspace(0.5, 3, 21).view(3, 7), torch.linspace(0.2, 2, V)
Warns = suregrad.LogitsMaterializedWarning


def flat_loss(z, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), LABELS.view(-1), **options)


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
    "numpy's names": lambda z: (z.logsumexp(axis=-1) * z.argmax(axis=-1)).sum(),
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


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.detach().numpy()))
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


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


BUILT = {
    "softmax": lambda z: z.softmax(-1).square().sum(),
    "cumsum": lambda z: flat_loss(z) + z.cumsum(1).mean(),
    "over tokens": lambda z: z.logsumexp(1).sum(),
    "probabilities": lambda z: F.cross_entropy(z[0], CLASSES.expand(7, V).to(z.dtype)),
    "mixing view": lambda z: F.cross_entropy(z.view(3, V, 7), LABELS),
    "cat": lambda z: torch.cat([z, z * 2]).square().mean(),
    "learnt temperature": lambda z: flat_loss(z / z.new_ones((), requires_grad=True)),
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
    "built later": lambda z: checkpointed(flat_loss, z) + z.topk(2)[0].mean(),
    "entropy": lambda z: checkpointed(lambda: (z.log_softmax(-1) * z.softmax(-1)).sum()),
    "chunks": lambda z: sum(checkpointed(lambda x: x.exp().sum(), x) for x in z.chunk(3)),
}


@pytest.mark.filterwarnings("ignore::suregrad.LogitsMaterializedWarning")
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoint_that_takes_them_from_outside(name):
    def check():
        model = Plain()
        check_fused(model, lambda m: CHECKPOINTED[name](m(TOKENS)), fused_copy(model, strict=False))

    if name == "loss" or hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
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
@pytest.mark.parametrize("name", ["transposed", "manual", "bias", "softmax", "Doubling"])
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
            return logits.square().sum()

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


def test_the_warning_names_the_operation_and_the_line():
    with pytest.warns(Warns, match=r"topk needs the real logits, \[3, 7, 23\]") as caught:
        fused_copy(Plain(), strict=False)(TOKENS).topk(2)
    assert caught[0].filename == __file__


def saved(z):
    torch.save({"z": z}, stream := io.BytesIO())
    assert b"suregrad" not in stream.getvalue()
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)["z"]


READERS = {
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "asarray": lambda z: torch.from_numpy(np.asarray(z.detach())),
    "data": lambda z: z.data,
    "tolist": lambda z: torch.tensor(z.tolist()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "save": saved,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "storage": lambda z: torch.empty(0).set_(z.untyped_storage()).view(3, 7, V),
    "copy into": lambda z: torch.zeros(3, 7, V).copy_(z),
    "tensor": lambda z: torch.tensor(z),
    "parameter": lambda z: nn.Parameter(z.detach()) + 0,
    "script": lambda z: torch.jit.CompilationUnit("def f(x):\n    return x + 0\n").f(z),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READERS)
def test_only_real_values_reach_the_user(name, mode):
    model = Plain()
    fused = fused_copy(model, strict=mode is not torch.enable_grad)
    with mode():
        assert torch.equal(READERS[name](fused(TOKENS)), model(TOKENS))
        assert f"{fused(TOKENS)[0, 0]}" == f"{model(TOKENS)[0, 0]}"


def test_reading_their_shape_builds_nothing():
    z, real = (m(TOKENS)[:, 1:].mT for m in (fused_copy(Plain()), Plain()))
    for read in (len, torch.Tensor.stride, torch.Tensor.is_contiguous, torch.numel):
        assert read(z) == read(real)
    assert (z.shape, z.dtype, z.device, z.requires_grad) == (
        real.shape,
        real.dtype,
        real.device,
        True,
    )


def test_their_gradient_is_there_if_asked_for_in_time():
    model = Plain()
    fused = fused_copy(model, strict=False)
    logits, real = fused(TOKENS), model(TOKENS)
    with pytest.warns(Warns):
        logits.retain_grad()
    assert torch.equal(*(torch.autograd.grad(flat_loss(z), z)[0] for z in (logits, real)))
    logits = fused(TOKENS)
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(flat_loss(logits), logits)
    if torch.__version__ >= "2.13":  # torch 2.4 does not show backward's inputs to a subclass
        with pytest.raises(RuntimeError, match="retain_grad"):
            flat_loss(logits).backward(inputs=[logits])


CHANGES = {
    "sgd": lambda m: torch.optim.SGD(m.parameters(), 0.1).step(),
    "fused adamw": lambda m: torch.optim.AdamW(m.parameters(), fused=True).step(),
    "data": lambda m: m.output.weight.requires_grad and m.output.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), torch.Tensor.tolist, flat_loss])
def test_reading_them_after_the_weight_changed(change, read):
    for frozen in (False, True):
        model = fused_copy(Plain())
        model.output.requires_grad_(not frozen)
        logits = model(TOKENS)
        flat_loss(logits).backward()
        with torch.no_grad():
            expected = read(model(TOKENS))
            CHANGES[change](model)
            if frozen:
                assert np.array_equal(read(logits), expected)
            else:
                with pytest.raises(RuntimeError, match="before the optimizer's step"):
                    read(logits)


def test_hidden_states_and_masks_that_change_afterwards():
    head, hidden, mask = nn.Linear(8, V), torch.randn(5, 8), torch.arange(5) > 2
    logits = suregrad.fuse(copy.deepcopy(head), head="")(hidden)
    chosen = logits[mask]
    mask.fill_(True)
    assert_close(chosen.logsumexp(-1), head(hidden)[3:].logsumexp(-1), 1e-6)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="hidden states were changed"):
        logits.argmax(-1)


# ---- Random programs -----------------------------------------------------------------------------


def random_step(rng, z):
    """An operation, as a function, for a tensor of z's shape."""
    a, b = rng.randrange(z.ndim), rng.randrange(z.ndim)
    size, number = z.shape[a], rng.choice([-1.5, 0.5, 2, 3.0])
    start, picks = rng.randrange(size), [rng.randrange(size) for _ in range(3)]
    before, mask = (
        (slice(None),) * a,
        torch.tensor([n == start or rng.random() < 0.5 for n in range(size)]),
    )
    order = rng.sample(range(z.ndim), z.ndim)

    def without_gradients(x):
        with torch.no_grad():
            return x * 1.0

    return rng.choice(
        [
            lambda x: x * number,
            lambda x: number * x,
            lambda x: x / number,
            torch.neg,
            torch.tanh,
            lambda x: x.transpose(a, b),
            lambda x: x.permute(order),
            lambda x: x.movedim(a, b),
            lambda x: x.flatten(min(a, b), max(a, b)),
            lambda x: x.reshape(-1, x.shape[-1]),
            lambda x: x.unsqueeze(a),
            lambda x: x.squeeze(a) if x.ndim > 1 else x,
            lambda x: x[None],
            lambda x: x[(*before, slice(start, None))],
            lambda x: x[(*before, slice(None, None, 2))],
            lambda x: x[(*before, mask)],
            lambda x: x[(*before, picks)],
            lambda x: x[..., None, :],
            lambda x: x.select(a, start) if x.ndim > 1 else x,
            lambda x: x.narrow(a, start, 1),
            lambda x: x.split(2, a)[-1],
            lambda x: x.log_softmax(a),
            lambda x: x.log_softmax(-1),
            lambda x: x + torch.arange(x.shape[-1]) / 9,
            lambda x: x + x.tanh(),
            torch.Tensor.contiguous,
            torch.clone,
            torch.Tensor.double,
            torch.Tensor.float,
            lambda x: x + x.detach(),
            lambda x: x + without_gradients(x),
            lambda x: x.mul_(number),
            lambda x: x.flip(a),
            Doubling.apply,
        ]
    )


def random_ending(rng, z):
    dim = rng.choice([d for d in range(z.ndim) if z.shape[d] == V] or [z.ndim - 1])
    shape = (*z.shape[:dim], *z.shape[dim + 1 :])
    labels = torch.tensor([rng.randrange(z.shape[dim]) for _ in range(int(np.prod(shape)))]).view(
        shape
    )
    return rng.choice(
        [
            lambda x: F.cross_entropy(x.movedim(dim, min(1, x.ndim - 1)), labels, reduction="none"),
            lambda x: F.nll_loss(x.movedim(dim, min(1, x.ndim - 1)), labels),
            lambda x: x.gather(dim, labels.unsqueeze(dim)),
            lambda x: x.logsumexp(dim),
            lambda x: x.sum(dim),
        ]
    )


def random_program(seed, logits):
    """Each step works on any earlier tensor, so views and in-place writes meet."""
    rng, tensors, steps = random.Random(seed), [logits], []
    for _ in range(rng.randrange(1, 7)):
        place = rng.choice([-1, -1, rng.randrange(len(tensors))])
        steps.append((place, step := random_step(rng, tensors[place])))
        tensors.append(step(tensors[place]))
    places = [-1, rng.randrange(len(tensors))]
    endings = [(place, random_ending(rng, tensors[place])) for place in places]

    def run(model):
        tensors = [model(TOKENS)]
        for place, step in steps:
            tensors.append(step(tensors[place]))
        results = [ending(tensors[place]).double().flatten() for place, ending in endings]
        return sum((x * torch.linspace(1, 2, len(x))).mean() for x in results)

    return run


@pytest.mark.parametrize("seeds", [range(at, at + 250) for at in range(0, 1000, 250)], ids=str)
def test_random_programs(seeds):
    model = Plain().double()
    fused, compared, deferred = fused_copy(model, strict=False), 0, 0
    for seed in seeds:
        try:
            program = random_program(seed, model(TOKENS))
            expected, expected_gradients = outcome(model, program)
        except RuntimeError:  # autograd refuses some in-place writes
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Warns)
            loss, gradients = outcome(fused, program)
        assert_close(loss, expected, 2e-6, f"the loss of program {seed}", floor=1.0)
        assert_same_gradients([*gradients, loss * 0 + 1], [*expected_gradients, expected * 0 + 1])
        built = any(each.category is Warns for each in caught)
        compared, deferred = compared + 1, deferred + (not built)
    assert compared > 200
    assert 40 < deferred < compared
