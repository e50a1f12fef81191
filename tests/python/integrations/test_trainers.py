"""torchtitan's and torchtune's released packages, through the calls that their trainers make."""

import copy
import functools
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional as F

import suregrad
from fusing import assert_same_gradients
from ranks import Collectives, named, needs_sharding, on_ranks
from sharded import VOCAB, batch, own_rows, whole
from support import assert_close

pytestmark = [needs_sharding, pytest.mark.sweep]


@pytest.fixture(autouse=True)
def trainers(monkeypatch):
    """See scripts/trainers.txt. The ranks inherit the path."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "trainers"))])


# ---- torchtitan ----------------------------------------------------------------------------------


# Each takes four ranks. The arguments are those of `titan.Plan`.
TITAN_PLANS = [
    {"shard": 2, "tensor": 2},
    {"shard": 2, "tensor": 2, "sequence_parallel": False, "tied": True},
    {"context": 2, "tensor": 2, "recomputes": True},
    {"shard": 2, "context": 2, "ulysses": True},
    {"replicate": 2, "shard": 2, "tied": True},
    {"pipeline": 2, "tensor": 2},
    {"pipeline": 2, "shard": 2, "schedule": "InterleavedZeroBubble"},
]


def two_steps(run):
    """The second would show a head that has stayed gathered, with its old values."""
    optimizer = torch.optim.SGD(run.parameters().values(), 0.5)
    for _ in range(2):
        weights, losses = run.exact()
        total = torch.as_tensor(run.step(), dtype=torch.float32).detach()
        dist.all_reduce(total)
        assert_close(total / run.plan.tensor, losses.sum() / run.count, 1e-5, "the loss")
        run.check_gradients(weights, losses.sum() / run.count)
        optimizer.step()
        optimizer.zero_grad()


def unusual_calls(run, fused):
    (model,), loss_fn = run.parts, run.loss_fn
    tokens, labels, keywords = run.batch(0)
    weights, losses = run.exact()
    with named("an evaluation"), torch.no_grad():
        loss, metrics = loss_fn(model(tokens, **keywords), labels)
        assert_close(loss, losses[0, run.replica].sum(), 1e-5)
        assert metrics == ({} if fused else {"label/max": labels.max()})
    with named("one rank's labels are too many"):
        fails = dist.get_rank() == dist.get_world_size() - 1
        with pytest.raises(ValueError, match="has shape" if fails else r"Rank \d failed"):
            loss_fn(model(tokens, **keywords), labels.repeat(1 + fails))
    with named("the first replica has no rows, and the loss is scaled"):
        rows = slice(None if run.replica else 0)
        loss = loss_fn(model(tokens, **keywords)[rows], labels[rows])[0]
        with Collectives() as seen:
            (3 * loss).backward()
        run.check_gradients(weights, 3 * losses[0, 1:].sum())
        # One for each FSDP unit: the embedding, two blocks, and the norm with the head. Sequence
        # parallelism adds two for each block, and one for the norm.
        assert len(seen.sent["reducescatter"]) == 4 + 5


def titan_steps():
    import titan

    for plan, fused in [*((x, True) for x in TITAN_PLANS), *((x, False) for x in TITAN_PLANS[::2])]:
        with named(plan, "fused" if fused else "in chunks"):
            run = titan.Run(titan.Plan(**plan), fused)
            two_steps(run)
            if plan == TITAN_PLANS[0]:
                with run.context.activate_spmd():
                    unusual_calls(run, fused)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="torchtitan needs Python 3.11")
def test_torchtitan():
    # FSDP looks for spmd_types when it is imported.
    on_ranks(4, titan_steps, seconds=600, start="spawn")


# ---- torchtune -----------------------------------------------------------------------------------


def tune_model(tied=True):
    from torchtune.models.qwen2 import qwen2

    torch.manual_seed(0)
    return qwen2(VOCAB, 2, 2, 2, 16, 24, 32, tie_word_embeddings=tied)


def tune_shard(model, custom_sharded_layers):
    from torch.distributed.device_mesh import init_device_mesh
    from torchtune import training

    condition = functools.partial(
        training.get_shard_conditions, names_to_match=custom_sharded_layers
    )
    training.shard_model(
        model, [condition], cpu_offload=False, dp_mesh=init_device_mesh("cpu", (2,))
    )
    return model


def tied_head():
    tokens, labels = batch(0)
    both = ["tok_embeddings", "output"]
    assert suregrad.check_sharding(tune_model(tied=False), both).ok
    assert suregrad.check_sharding(tune_model(), []).ok
    for plan in (both, both[:1]):
        report = suregrad.check_sharding(tune_model(), plan)
        assert "mixed Tensor and DTensor" in str(report.findings[-1].message)
        assert "last: []" in report.findings[-1].fix
        assert not suregrad.check_sharding(tune_shard(tune_model(), plan)).ok
        with pytest.raises(RuntimeError, match="DTensor"):
            tune_shard(tune_model(), plan)(tokens)

    exact = tune_model().double()
    F.cross_entropy(exact(tokens).double().mT, labels).backward()
    tokens, labels = own_rows(tokens, labels)
    divisor = suregrad.global_divisor([labels])
    for way, plan in itertools.product(("fuse", "linear", "chunked"), ([], ["tok_embeddings"])):
        model = tune_model()
        if way == "fuse" and plan:
            continue
        with named(way, plan):
            if way == "fuse":
                model = tune_shard(
                    copy.deepcopy(suregrad.fuse(model, head=model.output, strict=True)), plan
                )
                logits = model(tokens)
                assert type(logits) is not torch.Tensor
                loss = suregrad.cross_entropy(logits.mT, labels, divisor=divisor)
            else:
                head, model.output = model.output, torch.clone
                tune_shard(model, plan)
                summed = functools.partial(F.cross_entropy, reduction="sum")
                loss_fn = (
                    suregrad.LinearCrossEntropyLoss(head)
                    if way == "linear"
                    else suregrad.ChunkedLoss(head, summed)
                )
                loss = loss_fn(model(tokens), labels, divisor=divisor)
            loss.backward()
            found = [whole(x.grad) for x in model.parameters()]
            assert_same_gradients(found, [x.grad for x in exact.parameters()], 1e-5)


def test_torchtunes_tied_head():
    on_ranks(2, tied_head, start="spawn")
