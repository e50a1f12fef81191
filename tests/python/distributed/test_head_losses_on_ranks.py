"""Under FSDP2 and tensor parallelism, the losses that take a head leave no rank waiting."""

import itertools

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

import suregrad
from fusing import assert_same_gradients
from ranks import named, needs_sharding, on_ranks
from sharded import VOCAB, WIDTH, Model, batch, shard, whole
from support import assert_close

SUM = nn.CrossEntropyLoss(reduction="sum")
PLANS = [
    ("untied", ["output"]),
    ("untied", []),
    ("untied", [["norm", "output"]]),
    ("lora", ["output"]),
    ("lora", ["output.a", "output.b"]),
]


def summed(logits, labels):
    """Like many a hand-written loss, it returns a constant where no token counts."""
    if (labels == -7).any():
        raise ValueError("loss_fn met a label of -7")
    if not (labels != -100).any():
        return torch.zeros(())
    return F.cross_entropy(logits, labels, reduction="sum")


def losses(plans):
    for (kind, plan), way in itertools.product(plans, ("linear", "chunked")):
        model = shard(Model(kind), plan)
        loss = suregrad.LinearCrossEntropyLoss(model.output, reduction="sum", memory_budget=80_000)
        if way == "chunked":
            loss = suregrad.ChunkedLoss(model.output, summed, num_chunks=3)
        yield (kind, plan, way), model, loss
    model = shard(Model("lora"), ["output"])
    loss = suregrad.LinearCrossEntropyLoss(
        lambda x: model.output(x), reduction="sum", memory_budget=80_000
    )
    yield ("lora", ["output"], "a function"), model, loss


def check_a_step_of_rank_0_alone(kind, model, loss, without):
    """Rank 1 gives the head no rows, or no labels."""
    (tokens, labels), exact = batch(0), Model(kind).double()
    hidden, own = model(tokens), labels
    if dist.get_rank() == 1 and without == "rows":
        hidden, own = hidden[:0], labels[:0]
    elif dist.get_rank() == 1:
        own = torch.full_like(labels, -100)
    (dist.get_world_size() * loss(hidden, own)).backward()
    F.cross_entropy(exact(tokens, exact.output).mT, labels, reduction="sum").backward()
    found = [whole(x.grad) for x in model.parameters()]
    assert_same_gradients(found, [x.grad for x in exact.parameters()], 1e-5)


def a_rank_with_nothing_to_score(plans):
    for without in ("rows", "labels"):
        for case, model, loss in losses(plans):
            with named(without, *case):
                check_a_step_of_rank_0_alone(case[0], model, loss, without)


def failing_hook(module, args):
    raise ValueError("a hook failed")


def last_label(value):
    return lambda x, y: (x, y.flatten().index_fill(0, torch.tensor(-1), value).view(y.shape))


MISTAKES = {
    "target's shape": (ValueError, lambda x, y: (x, y[:, 1:])),
    "target's type": (TypeError, lambda x, y: (x, y.tolist())),
    "hidden's width": ((ValueError, RuntimeError), lambda x, y: (x[..., 1:], y)),
    "large label": (IndexError, last_label(VOCAB)),
    "negative label": ((IndexError, ValueError), last_label(-7)),
    "hook": (ValueError, lambda x, y: (x, y)),
}


def one_rank_fails(plans):
    fails = dist.get_rank() == 1
    for case, model, loss in losses(plans):
        for name, (error, mistake) in MISTAKES.items():
            tokens, labels = batch(0)
            arguments, hooks = (model(tokens), labels), []
            if fails and name == "hook":
                hooks.append(model.output.register_forward_pre_hook(failing_hook))
            with named(name, *case), pytest.raises(error, match=None if fails else "Rank 1 failed"):
                loss(*(mistake(*arguments) if fails else arguments))
            for hook in hooks:
                hook.remove()
        with named("the next step", *case):
            assert hasattr(list(model.output.parameters())[-1], "placements")  # sharded again
            check_a_step_of_rank_0_alone(case[0], model, loss, "labels")


def one_rank_evaluates_a_gathered_head():
    head = shard(nn.Linear(4, 9), [])
    loss = suregrad.LinearCrossEntropyLoss(lambda x: F.linear(x, head.weight, head.bias))
    head(torch.ones(2, 4))
    if dist.get_rank() == 0:
        with torch.no_grad():
            assert loss(torch.ones(2, 4), torch.arange(2)) > 0


def a_function_that_hides_a_sharded_head():
    """The loss cannot find the head, so FSDP's own hooks gather it for each chunk."""
    for plan in ([], ["output"], ["output.a", "output.b"]):
        model = shard(Model("lora"), plan)
        loss = suregrad.ChunkedLoss(lambda x, m=model: m.get_submodule("output")(x), SUM)
        with named("a function", plan):
            check_a_step_of_rank_0_alone("lora", model, loss, "labels")


def one_tensor_parallel_rank_fails():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, fails = Model(), dist.get_rank() == 1
    style = ColwiseParallel(output_layouts=Replicate())
    head = parallelize_module(nn.Linear(WIDTH, VOCAB + 1), init_device_mesh("cpu", (2,)), style)
    loss, (tokens, labels) = suregrad.ChunkedLoss(head, summed, num_chunks=3), batch(0)
    for name, wrong in {"shape": labels[:, 1:], "loss_fn": torch.full_like(labels, -7)}.items():
        with named(name), pytest.raises(ValueError, match=None if fails else "Rank 1 failed"):
            loss(model(tokens), wrong if fails else labels)
    assert_close(loss(model(tokens), labels), SUM(head(model(tokens)).mT, labels), 1e-6)


def every_case(plans):
    a_function_that_hides_a_sharded_head()
    one_tensor_parallel_rank_fails()
    a_rank_with_nothing_to_score(plans)
    one_rank_fails(plans)
    one_rank_evaluates_a_gathered_head()


@needs_sharding
@pytest.mark.parametrize("plans", [PLANS[:1], pytest.param(PLANS[1:], marks=pytest.mark.sweep)])
def test_no_rank_is_left_waiting(plans):
    on_ranks(2, every_case, plans)
