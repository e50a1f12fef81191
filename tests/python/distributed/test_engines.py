"""fuse() under each training engine on two ranks, against one unfused process in float64."""

import contextlib
import copy
import functools
import itertools
import sys
import threading
import warnings

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn import functional as F
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

import suregrad
from engine_setups import RATE, Zero, ddp, fsdp1, fsdp2, needs, trained, weights_of
from fusing import TOKENS, Plain, assert_same_gradients, flat_loss, kernel_calls
from ranks import named, needs_sharding, on_ranks
from sharded import Model, batch, own_rows
from support import assert_close

LAYERS = ["layers.0", "layers.1"]
KINDS = ["untied", "shared", "lora"]
RARER_KINDS = ["frozen head", "frozen body", "checkpointed"]


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")


def two_results(logits, labels):
    chosen = logits.float().gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return ((logits.float().logsumexp(-1) - chosen) * (labels >= 0)).sum()


def by_chunks(logits, labels):
    """The same loss, by way of a cumulative sum, which no kernel computes."""
    logits = logits.float()
    chosen = logits.take_along_dim(labels.clamp(min=0)[..., None], -1)[..., 0]
    return ((logits.logcumsumexp(-1).amax(-1) - chosen) * (labels >= 0)).sum()


def built(logits, labels):
    logits = logits * 1
    with pytest.warns(suregrad.LogitsMaterializedWarning):
        logits.untyped_storage()
    return cross_entropy(logits, labels)


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, upstream: upstream)


def through_a_function(logits, labels):
    with pytest.warns(suregrad.LogitsMaterializedWarning):
        return cross_entropy(Same.apply(logits), labels)


class Criterion(nn.Module):
    """ZeRO-3 puts its hooks on this module's inputs too."""

    forward = staticmethod(cross_entropy)


class Scored(Model):
    """Returns the logits, and with labels the loss before them, as transformers does."""

    def __init__(self, kind):
        super().__init__(kind)
        self.criterion, self.kind = Criterion(), kind
        if kind == "frozen body":
            self.requires_grad_(False)
        if kind.startswith("frozen"):
            self.output.requires_grad_(kind == "frozen body")

    def forward(self, tokens, labels=None):
        def finish(hidden):
            logits = self.output(hidden)
            return logits if labels is None else (self.criterion(logits, labels), logits)

        if self.kind == "checkpointed":
            return checkpoint(finish, super().forward(tokens), use_reentrant=False)
        return super().forward(tokens, finish)


def all_on_rank_0(*tensors):
    return [x[: len(x) * (dist.get_rank() == 0)] for x in tensors]


def check_after_step(logits, expected, tolerance, may_last):
    """Logits that met an unusual function may have kept a copy of the weights."""
    try:
        found, error = logits.logsumexp(-1), None
    except RuntimeError as raised:
        error = raised
    if error is None:
        assert may_last
        assert_close(found, expected.logsumexp(-1), tolerance)
    else:
        assert "before the optimizer's step" in str(error)


def check_engine(
    wrap,
    kind="untied",
    score=None,
    *,
    fuse_first=True,
    micro_batches=1,
    split=own_rows,
    tolerance=2e-5,
):
    """Three steps, each followed by an evaluation. Without `score` the model computes its loss."""
    model, exact = Scored(kind), Scored(kind).double()
    builds, head = score in (built, through_a_function), model.output
    fuse = lambda: suregrad.fuse(model, head=head, strict=not builds)  # noqa: E731
    engine = wrap(fuse() if fuse_first else model)
    if not fuse_first:
        head = model.output
        fuse()
    start = weights_of(engine.model)
    exact.load_state_dict(start, strict=False)
    optimizer = torch.optim.SGD(trained(exact), RATE)

    def forward(tokens, labels, score):
        if score is None:
            return engine.call(tokens, labels)
        logits = engine.call(tokens)
        return score(logits, labels), logits

    for step in range(3):
        for part in range(micro_batches):
            tokens, labels = batch(step + 3 * part)
            own, last = split(tokens, labels), part == micro_batches - 1
            with contextlib.nullcontext() if last else engine.accumulating():
                with kernel_calls() as calls:
                    loss, logits = forward(*own, score)
                assert calls or builds or score is by_chunks or not len(own[0])
                engine.backward(loss / 16)
            expected = exact(tokens)
            F.cross_entropy(expected.mT, labels, reduction="sum").div(32).backward()
            with torch.no_grad():  # a metric, after the engine has freed the head
                assert_close(logits.logsumexp(-1), split(expected)[0].logsumexp(-1), tolerance)
            engine.step(last)
        optimizer.step()
        optimizer.zero_grad()
        if kind == "frozen head":
            assert_close(logits.logsumexp(-1), split(expected)[0].logsumexp(-1), tolerance)
        elif not builds:
            assert type(logits) is not torch.Tensor
            check_after_step(logits, split(expected)[0], tolerance, may_last=score is by_chunks)
        with torch.no_grad():
            tokens, labels = own_rows(*batch(8))
            loss, logits = forward(tokens, labels, score and cross_entropy)
            assert_close(loss, exact(tokens, labels)[0], tolerance)
            if dist.get_rank() == 0:  # one rank alone may read them
                assert_close(logits.logsumexp(-1), exact(tokens).logsumexp(-1), tolerance)
            assert type(logits) is not torch.Tensor
    report = suregrad.fusion_report(engine.call)
    assert (report.calls >= 3, bool(report.built), report.skipped) == (True, builds, {})
    moved, right = weights_of(engine.model), dict(exact.named_parameters())
    assert_same_gradients(
        [moved[name].double() - start[name] for name in right],
        [x.detach() - start[name] for name, x in right.items()],
        tolerance,
    )


def check_each(wrap, kinds=KINDS, scores=(None, cross_entropy), **options):
    for kind, score in itertools.product(kinds, scores):
        with named(kind, score, options):
            check_engine(wrap, kind, score, **options)


def check_chunked(wrap, kinds=("shared", "lora"), **options):
    check_each(wrap, kinds, [by_chunks], **options)
    check_each(wrap, kinds[-1:], [by_chunks], split=all_on_rank_0, **options)


class Roundabout(Model):
    """Multiplies by the head's weight itself, as a trainer with a loss of its own does."""

    def forward(self, tokens, calls_head):
        hidden, head = super().forward(tokens), self.output
        return head(hidden) if calls_head else F.linear(hidden, head.weight, head.bias)


def check_warning(wrap):
    """It comes at the first step that goes round the head, on every rank, and only then."""
    engine = wrap(suregrad.fuse(Roundabout(), head="output"))
    for step, (calls_head, warns) in enumerate([(True, 0), (True, 0), (False, 1), (False, 0)]):
        tokens, labels = own_rows(*batch(step))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.backward(cross_entropy(engine.call(tokens, calls_head), labels) / 16)
            engine.step(True)
        assert sum(x.category is suregrad.NotFusedWarning for x in caught) == warns, step


def check_unusual(wrap, **options):
    check_each(wrap, RARER_KINDS, **options)
    check_each(wrap, ["untied"], [two_results, built, through_a_function], **options)
    check_each(wrap, ["untied", "lora"], split=all_on_rank_0, **options)
    check_each(wrap, ["untied"], [cross_entropy], fuse_first=False, **options)


THOROUGH = pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.sweep)])


def under_ddp(thorough):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        wrap = functools.partial(ddp, **options)
        with named(options):
            check_unusual(wrap) if thorough else check_chunked(wrap, ["lora"])
    if not thorough:
        check_each(ddp, micro_batches=2)
        check_warning(ddp)


@THOROUGH
def test_ddp(thorough):
    on_ranks(2, under_ddp, thorough)


def under_fsdp1(original, thorough):
    half = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    strategies = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"] if thorough else ["FULL_SHARD"]
    for units in (LAYERS, [*LAYERS, "output"]):
        wrap = functools.partial(fsdp1, units=units, use_orig_params=original)
        kinds = ["untied", *["shared"] * (units == LAYERS)]
        with named(units):
            kinds += ["lora"] * original  # else a unit is frozen as a whole
            if not thorough:
                check_each(wrap, kinds, [None])
                check_chunked(wrap, kinds[-1:])
            else:
                check_each(wrap, kinds, [cross_entropy, by_chunks])
                check_each(wrap, ["untied"], [None], split=all_on_rank_0)
                check_each(wrap, RARER_KINDS if original else ["checkpointed"])
                check_each(wrap, ["untied"], micro_batches=2)
                check_each(wrap, ["untied"], [two_results, built, through_a_function])
                check_each(wrap, ["untied"], [cross_entropy], fuse_first=False)
        for name in strategies:
            options = {"mixed_precision": half, "sharding_strategy": fsdp.ShardingStrategy[name]}
            with named(units, name):
                check_each(functools.partial(wrap, **options), ["untied"], tolerance=0.05)
    check_warning(functools.partial(fsdp1, units=LAYERS, use_orig_params=original))
    with named("an adapter's layers apart, as PEFT has them wrapped"):
        units = [*LAYERS, "output.base", "output.a", "output.b"]
        check_each(functools.partial(fsdp1, units=units, use_orig_params=original), ["lora"])


@THOROUGH
@pytest.mark.parametrize(
    "original",
    [pytest.param(False, marks=pytest.mark.sweep), True],
    ids=["flat", "use_orig_params"],
)
def test_fsdp1(original, thorough):
    on_ranks(2, under_fsdp1, original, thorough, seconds=240)


def summoned():
    wrapper, tokens = fsdp1(Scored("untied"), LAYERS).call, batch(0)[0]
    suregrad.fuse(wrapper, head=wrapper.output)
    with torch.no_grad(), wrapper.summon_full_params(wrapper, recurse=False):
        logits = wrapper.module(tokens)
    assert_close(logits.logsumexp(-1), Scored("untied").double()(tokens).logsumexp(-1), 1e-6)
    assert type(logits) is not torch.Tensor


def test_logits_outlive_summon_full_params():
    on_ranks(2, summoned)


def under_fsdp2(thorough):
    for units in (LAYERS, [*LAYERS, "output"]):
        wrap = functools.partial(fsdp2, units=units)
        with named(units):
            if thorough:
                check_unusual(wrap)
            else:
                check_each(wrap, ["untied"], split=all_on_rank_0)
                check_chunked(wrap, ["lora"])
    check_warning(functools.partial(fsdp2, units=LAYERS))


@needs_sharding
@THOROUGH
def test_fsdp2(thorough):
    on_ranks(2, under_fsdp2, thorough, seconds=240)


def under_zero(thorough):
    for stage, frees in [(1, True), (2, True), (3, True), *[(3, False)] * thorough]:
        wrap = functools.partial(Zero, stage=stage, frees=frees)
        accumulating = functools.partial(wrap, micro_batches=2)
        direct = functools.partial(accumulating, direct=True)
        with named(stage, frees):
            if not thorough:
                check_each(wrap, KINDS if stage == 3 else ["untied"], [None])
                check_chunked(direct, ["lora"], micro_batches=2)
                check_warning(wrap)
            else:
                check_each(wrap, KINDS, [cross_entropy, by_chunks])
                half = functools.partial(wrap, bf16={"enabled": True})
                check_each(half, ["shared"], tolerance=0.05)
                check_each(accumulating, ["untied"], micro_batches=2)
                # Unfused too, DeepSpeed scales twice if the model returns a loss and its logits.
                outside = [two_results, built, through_a_function]
                check_each(direct, ["untied"], outside, micro_batches=2)
                if stage == 3:
                    check_unusual(wrap)


@needs("deepspeed")
@THOROUGH
def test_deepspeed(thorough):
    on_ranks(2, under_zero, thorough, seconds=400)


def hooks_after_unfuse():
    before = dict(optimizers._global_optimizer_post_hooks)
    engine = fsdp2(Scored("untied"), [*LAYERS, "output"])
    model = suregrad.fuse(engine.model, head="output")
    model(*batch(0))  # it has no backward, and so leaves the head gathered
    assert not hasattr(model.output.weight, "placements")
    suregrad.unfuse(model)
    assert hasattr(model.output.weight, "placements")
    assert optimizers._global_optimizer_post_hooks == before
    model(*batch(0))
    assert hasattr(model.output.weight, "placements")


@needs_sharding
def test_unfuse_leaves_fsdp_as_it_was():
    on_ranks(2, hooks_after_unfuse)


def test_threads_each_train_a_fused_model():
    def train(model, errors):
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        try:
            for _ in range(15):
                kept += [model(TOKENS) for _ in range(20)]  # each is a live call
                flat_loss(kept[-1]).backward()
                optimizer.step()
                optimizer.zero_grad()
        except Exception as error:
            errors.append(error)

    model, errors, interval = Plain(), [], sys.getswitchinterval()
    fused = [suregrad.fuse(copy.deepcopy(model), head="output", strict=True) for _ in range(3)]
    threads = [threading.Thread(target=train, args=(each, errors)) for each in fused]
    sys.setswitchinterval(1e-6)
    try:
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    finally:
        sys.setswitchinterval(interval)
    train(model.double(), errors)
    if errors:
        raise errors[0]
    for each in fused:
        assert_same_gradients(list(each.parameters()), list(model.parameters()))
