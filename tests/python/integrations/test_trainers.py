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


def titan_model(context):
    """Its own Llama and sharding plan. The blocks are left out: their attention needs a GPU."""
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.config.configs import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3.flavors import build_model_config

    parallelism = ParallelismConfig(enable_sequence_parallel=context.enable_sequence_parallel)
    config = build_model_config("debugmodel", parallelism=parallelism, seq_len=16)
    config.layers = []
    torch.manual_seed(0)
    with context.activate_spmd():
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        local_compile_regions=[],
        activation_remat=None,
        dump_folder="",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Its plan asks for NCCL's premultiplied sum, with a factor of 1. Gloo has only the sum.
            module.set_force_sum_reduction_for_comms(True)
    return model


def titan_steps(tensor_ranks):
    from torchtitan.components import loss as theirs
    from torchtitan.distributed import ParallelismContext, parallelism_context

    from suregrad.integrations.torchtitan import ChunkedLoss

    class OtherLoss(theirs.CrossEntropyLoss):
        def __call__(self, pred, labels, count=None, **inputs):
            metrics = {"label/max": labels.max()} if len(labels) else {}
            return super().__call__(pred, labels, count)[0], metrics

    size, parallelism_context.device_type = dist.get_world_size(), "cpu"  # it assumes a GPU
    context = ParallelismContext(1, size // tensor_ranks, 1, tensor_ranks, 1, 1, size, True)
    context.build_mesh()
    generator = torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(2048, (2, size // tensor_ranks, 14), generator=generator)
    labels[0, :5], mine = -100, dist.get_rank() // tensor_ranks
    count = (labels >= 0).sum()
    for fused in (True, False):
        model, loss_fn = titan_model(context), ChunkedLoss.Config(num_chunks=4).build()
        if not fused:
            loss_fn.loss_fn = OtherLoss(theirs.CrossEntropyLoss.Config(global_vocab_size=2048))
        assert isinstance(loss_fn, theirs.ChunkedLossWrapper)
        loss_fn.set_lm_head(model.lm_head)
        model._skip_lm_head = True
        embed, norm, head = (whole(x).double().requires_grad_() for x in model.parameters())
        hidden = F.rms_norm(embed[tokens], norm.shape, norm, model.norm.eps)
        losses = F.cross_entropy((hidden @ head.T).mT, labels, reduction="none") / count
        (3 * losses.sum()).backward(retain_graph=True)
        with named(fused), context.activate_spmd():
            with Collectives() as seen:
                loss, metrics = loss_fn(
                    model(tokens[mine]), labels[mine], global_loss_token_counts=count
                )
                (3 * loss).backward()
            # One for each FSDP unit. Sequence parallelism adds one behind the embedding, and one
            # in the norm's backward.
            assert len(seen.sent["reducescatter"]) == 2 + 2 * (tensor_ranks > 1)
            assert_close(loss, losses[mine].sum(), 1e-5)
            assert metrics == ({} if fused else {"label/max": labels[mine].max()})
            with torch.no_grad():
                assert_close(loss_fn(model(tokens[mine]), labels[mine])[0], loss * count, 1e-5)
        gradients = [whole(x.grad) for x in model.parameters()]
        assert_same_gradients(gradients, [x.grad for x in (embed, norm, head)], 1e-5)

        with named(fused, "one rank's labels are too many"), context.activate_spmd():
            fails = dist.get_rank() == size - 1
            with pytest.raises(ValueError, match="has shape" if fails else r"Rank \d failed"):
                loss_fn(model(tokens[mine]), labels[mine].repeat(1 + fails))
        with named(fused, "the first replica has no rows"), context.activate_spmd():
            model.zero_grad()
            rows = slice(None if mine else 0)
            loss_fn(model(tokens[mine])[rows], labels[mine][rows], count)[0].backward()
        expected = torch.autograd.grad(losses[1:].sum(), (embed, norm, head))
        assert_same_gradients([whole(x.grad) for x in model.parameters()], expected, 1e-5)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="torchtitan needs Python 3.11")
@pytest.mark.parametrize("tensor_ranks", [1, 2])
def test_torchtitan(tensor_ranks):
    # FSDP looks for spmd_types when it is imported.
    on_ranks(2 * tensor_ranks, titan_steps, tensor_ranks, start="spawn")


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
