"""Our losses under DDP and every legal FSDP2 plan, against one process."""

import collections
import itertools
import re
import socket
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import suregrad
from fusing import assert_same_gradients
from ranks import Collectives, named, needs_sharding, on_ranks
from sharded import VOCAB, WIDTH, Model, batch, check_training, own_rows, shard, whole
from support import assert_close, run_python

LAYERS = ["layers.0", "layers.1"]
PLANS = {
    "in the root": ("untied", LAYERS),
    "alone": ("untied", [*LAYERS, "embed", "output"]),
    "with the norm": ("untied", [*LAYERS, ["norm", "output"]]),
    "shared, in the root": ("shared", [*LAYERS, "norm"]),
    "shared, in one unit": ("shared", [*LAYERS, ["embed", "output"]]),
    "shared, with the norm": ("shared", [*LAYERS, ["embed", "norm", "output"]]),
    "borrowed, in the root": ("borrowed", LAYERS),
    "borrowed, in one unit": ("borrowed", [*LAYERS, ["embed", "output"]]),
    "lora, alone": ("lora", [*LAYERS, "output"]),
    "lora, in parts": ("lora", [*LAYERS, "output.a", "output.b"]),
}
WAYS = ["linear", "chunked", "fuse"]


def loss_function(way, inside, model, head, call=None):
    call = model if call is None else call
    if way == "fuse":
        suregrad.fuse(model, head=head, strict=True)

        def score(logits, labels, divisor):
            return F.cross_entropy(logits.float().mT, labels, reduction="sum") / divisor

    elif way == "linear":
        loss = suregrad.LinearCrossEntropyLoss(head, memory_budget=80_000)
    else:
        loss = suregrad.ChunkedLoss(head, nn.CrossEntropyLoss(reduction="sum"), num_chunks=3)

    def loss_of(tokens, labels, divisor):
        if way == "fuse" and inside:
            return call(tokens, lambda hidden: score(head(hidden), labels, divisor))
        if way == "fuse":
            return score(call(tokens, head), labels, divisor)
        if inside:
            return call(tokens, lambda hidden: loss(hidden, labels, divisor=divisor))
        return loss(call(tokens), labels, divisor=divisor)

    return loss_of


def frozen(model, part):
    for name, parameter in model.named_parameters():
        of_head = any(parameter is x for x in model.output.parameters()) or name.startswith(
            "output"
        )
        if part == ("head" if of_head else "body"):
            parameter.requires_grad_(False)
    return model


def evaluation(loss_of):
    def evaluate():
        with torch.no_grad():
            assert loss_of(*own_rows(*batch(0)), 1).isfinite()

    return evaluate


def every_variant(plan_name, way):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    kind, plan = PLANS[plan_name]
    half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    variants = ["plain", "head", "accumulation", "evaluation", "bfloat16", "resharding root"]
    for inside, variant in itertools.product(
        (True, False), variants + ["body"] * (kind != "borrowed")
    ):
        options = {
            "bfloat16": {"mp_policy": half},
            "resharding root": {"reshard_after_forward": True},
        }
        with named(inside, variant):
            model = shard(frozen(Model(kind), variant), plan, **options.get(variant, {}))
            loss_of = loss_function(way, inside, model, model.output)
            extra = {
                "accumulation": {"micro_batches": 2},
                "evaluation": {"between": evaluation(loss_of)},
                "bfloat16": {"tolerance": 0.05},
            }
            check_training(model, frozen(Model(kind), variant), loss_of, **extra.get(variant, {}))


CASES = [(plan, way) for plan in PLANS for way in WAYS if way != "fuse" or "borrowed" not in plan]


@needs_sharding
@pytest.mark.sweep
@pytest.mark.parametrize(("plan", "way"), CASES)
def test_every_legal_plan(plan, way):
    on_ranks(2, every_variant, plan, way)


def count_collectives():
    for (plan_name, way), inside, reshards in itertools.product(CASES, (True, False), (None, True)):
        kind, plan = PLANS[plan_name]
        if kind == "lora":
            continue
        model = shard(Model(kind), plan, reshard_after_forward=reshards)
        loss_of = loss_function(way, inside, model, model.output)
        for step in range(2):
            with named(plan_name, way, inside, reshards, step), Collectives() as seen:
                loss_of(*own_rows(*batch(step)), 5).backward()
                # Only the head's unit and an untied embedding's are as large as the vocabulary.
                large = collections.Counter(
                    kind for kind, x in seen.sent.items() for n, _ in x if n >= VOCAB * WIDTH / 2
                )
                apart = kind == "untied" and plan_name != "in the root"
                embedding = (1 + ("embed" in plan or bool(reshards))) * apart
                assert large == {"allgather": 1 + embedding, "reducescatter": 1 + apart}, large


@needs_sharding
def test_the_head_is_gathered_once_and_reduced_once():
    on_ranks(2, count_collectives)


def deferred_logits_are_read_later():
    exact, (tokens, labels) = Model(), batch(0)
    expected = exact(tokens, exact.output)
    model = suregrad.fuse(shard(Model(), PLANS["alone"][1]), head="output")
    with torch.no_grad():
        logits = model(tokens, model.output)
    if dist.get_rank() == 0:
        assert_close(logits.exp(), expected.exp(), 1e-6)
    logits = model(tokens, model.output)
    F.cross_entropy(logits.mT, labels).backward()
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert_close(logits.logsumexp(-1), expected.logsumexp(-1), 1e-6)
    assert hasattr(model.output.weight, "placements"), "clipping would miss the head's gradient"
    torch.optim.AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        logits.argmax(-1)
    assert hasattr(model.output.weight, "placements")
    for build in (lambda z: z.cumsum(0)[:1] * 0 + z, Same.apply):
        model = suregrad.fuse(shard(frozen(Model(), "body"), PLANS["alone"][1]), head="output")

        def loss_of(tokens, labels, divisor, model=model, build=build):
            with pytest.warns(suregrad.LogitsMaterializedWarning):
                logits = build(model(tokens, model.output))
            return F.cross_entropy(logits.mT, labels, reduction="sum") / divisor

        check_training(model, frozen(Model(), "body"), loss_of)


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, upstream: upstream)


@needs_sharding
def test_deferred_logits_after_fsdp_has_freed_the_head():
    on_ranks(2, deferred_logits_are_read_later)


def forward_without_backward():
    for way in WAYS:
        with named(way):
            model = shard(Model(), [*LAYERS, "embed", "norm", "output"])
            exact, (tokens, labels) = Model(), batch(0)
            loss_of = loss_function(way, False, model, model.output)
            optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (model, exact)]
            for _ in range(2):
                expected = F.cross_entropy(exact(tokens, exact.output).mT, labels, reduction="sum")
                assert_close(loss := loss_of(tokens, labels, 1), expected, 1e-5)
                (loss + expected).backward()
                loss_of(tokens, labels, 1)
                for optimizer in optimizers:
                    optimizer.step()


@needs_sharding
def test_a_forward_without_a_backward_leaves_no_stale_head():
    on_ranks(2, forward_without_backward)


def under_ddp(options):
    for way, inside, kind in itertools.product(WAYS, (True, False), ("shared", "lora")):
        # DDP takes a head that forward did not use for unused, with any loss.
        if inside or way == "fuse" or not options:
            with named(way, inside, kind):
                model = Model(kind)
                wrapper = DistributedDataParallel(model, **options)
                loss_of = loss_function(way, inside, model, model.output, wrapper)
                check_training(model, Model(kind), loss_of)


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str
)
def test_ddp(options):
    on_ranks(2, under_ddp, options)


def compiled(what):
    for way in WAYS:
        with named(way):
            model = Model()
            for layer in model.layers if what == "layers" else ():
                layer.compile(backend="aot_eager")
            shard(model, PLANS["with the norm"][1])
            call = model if what == "layers" else torch.compile(model, backend="aot_eager")
            check_training(
                model, Model(), loss_function(way, way == "fuse", model, model.output, call)
            )


@needs_sharding
@pytest.mark.parametrize("what", ["layers", "model"])
@pytest.mark.sweep
def test_with_compile(what):
    on_ranks(2, compiled, what)


def divisors():
    rank, classes = dist.get_rank(), torch.rand(VOCAB)
    targets, weights = [batch(seed)[1] for seed in range(2)], [torch.rand(4, 8) for _ in range(2)]
    terms = [
        (w * classes[y.clamp(min=0)] * (y >= 0))[:, 1:].sum()
        for y, w in zip(targets, weights, strict=True)
    ]
    options = {"token_weights": own_rows(*weights), "weight": classes, "shift": 1}
    assert_close(suregrad.global_divisor(own_rows(*targets), **options), sum(terms) / 2, 1e-6)
    count = suregrad.global_divisor(targets[: 2 * rank], averaged=False)
    assert count == sum((y >= 0).sum() for y in targets)

    loss = suregrad.LinearCrossEntropyLoss(shard(nn.Linear(WIDTH, VOCAB), []))
    for label, text in ((-1, "rank 1|target.0, 3"), (VOCAB, f"rank 1 .* {VOCAB}")):
        labels = targets[0].clone()
        labels[0, 3] = label if rank else 0
        with pytest.raises(IndexError, match=f"(?i){text}"):
            loss(torch.randn(4, 8, WIDTH), labels, divisor=suregrad.global_divisor([labels]))


@needs_sharding
def test_the_divisor_and_a_bad_label_on_one_rank():
    on_ranks(2, divisors, seconds=30)


def divisors_of_a_group():
    rank, labels = dist.get_rank(), torch.arange(4)
    for bad in (7, labels.numpy(), labels.to("meta"), iter([labels])):
        with named(bad), pytest.raises((TypeError, ValueError), match="target"):
            suregrad.global_divisor(bad if rank == 2 else [labels])
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in group"):
            suregrad.global_divisor([labels], group=group)
        return
    divisor = suregrad.global_divisor([labels[: 2 * rank]], group=group)
    assert divisor == 3
    with pytest.raises(IndexError, match="rank 2 gave"):
        suregrad.linear_cross_entropy(torch.ones(4, 2), torch.ones(3, 2), labels, divisor=divisor)
    with pytest.raises(IndexError, match=r"Rank 2|target\[0\]"):
        suregrad.global_divisor([labels - (rank == 2) * 1], group=group)


def test_the_divisor_leaves_no_rank_waiting_and_keeps_to_its_group():
    on_ranks(3, divisors_of_a_group, seconds=30)


def documented_example():
    page, names = Path(__file__).parents[3] / "docs/sharding.md", {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(code, names)
    batches = [None, None]
    dist.all_gather_object(batches, names["micro_batches"])
    tokens, labels = map(torch.cat, zip(*batches[0], *batches[1], strict=True))
    torch.manual_seed(0)
    exact = names["Model"]().double()
    F.cross_entropy(exact.output(exact(tokens))[:, :-1].mT, labels[:, 1:]).backward()
    found = [whole(x.grad) for x in names["model"].parameters()]
    assert_same_gradients(found, [x.grad for x in exact.parameters()], 1e-5)


@needs_sharding
def test_the_example_in_the_docs_gives_the_gradients_of_one_process():
    on_ranks(2, documented_example)


def old_torch():
    head = shard(nn.Linear(WIDTH, VOCAB), [])
    suregrad._core.version.TORCH_IS_RECENT = False
    with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
        suregrad.LinearCrossEntropyLoss(head)


@needs_sharding
def test_an_older_torch_is_told_so():
    on_ranks(1, old_torch)


@needs_sharding
@pytest.mark.sweep
def test_the_torchrun_example(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = Path(__file__).parents[3] / "examples/fsdp_training.py"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    late = Path(__file__).with_name("with_a_late_gloo_thread.py")
    printed = run_python(*launch, f"--master-port={port}", late, script, timeout=180).stdout
    assert "error: bad_sharding" in printed
    assert "suregrad found no error" in printed
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.2 * first
