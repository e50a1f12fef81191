"""A vocabulary that is split among ranks, alone and with FSDP and context parallelism."""

import functools
import itertools

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import oracle
import suregrad
from ranks import Collectives, named, needs_sharding, on_ranks
from sharded import Model, batch, check_training, shard, whole
from support import GRADIENT_TOLERANCE, assert_close, gradients_of, in_float64, random_problem
from suregrad.backends import devices
from suregrad.losses import labels as label_checks

pytestmark = needs_sharding


def spread(tensor, dim=None, mesh=None):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    placed = distribute_tensor(tensor.detach(), mesh, [Replicate() if dim is None else Shard(dim)])
    return placed.requires_grad_(tensor.requires_grad)


def check(function, exact_function, hidden, weight, bias, target, layout, /, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    placed = hidden if layout == "plain" else spread(hidden, layout, mesh)
    given = {
        "input": placed,
        "linear_weight": spread(weight, 0, mesh),
        "linear_bias": spread(bias, 0, mesh),
    }
    exact = dict(zip(given, map(in_float64, (hidden, weight, bias)), strict=True))
    found, expected = (
        function(**given, target=target, **options),
        exact_function(**exact, target=target, **options),
    )
    if isinstance(found, tuple):
        assert torch.equal(found[3], expected[3])
        found, expected = torch.stack(found[:3]), torch.stack(expected[:3])
    assert type(found) is torch.Tensor
    assert_close(found, expected, 2e-5)
    upstream = torch.randn(found.shape) * (1024 if hidden.dtype == torch.float16 else 1)
    wanted = gradients_of(expected, exact, upstream)
    for name, gradient in gradients_of(found, given, upstream).items():
        assert_close(whole(gradient), wanted[name], GRADIENT_TOLERANCE[hidden.dtype], name)


def every_option(backend):
    every = {"weight": torch.rand(50), "token_weight": torch.rand(2, 7), "label_smoothing": 0.1}
    every.update(shift=1, logit_scale=-0.5, softcap=3.0, z_loss=0.01, divisor=4.0)
    choices = [
        {},
        every,
        {"reduction": "none", "ignore_index": 3, "logit_scale": torch.randn(2, 7)},
        {"reduction": "sum", "label_smoothing": 1},
    ]
    dtypes = torch.float32, torch.bfloat16, torch.float16

    def ours(function):
        return lambda **given: function(**given, backend=backend)

    for layout, dtype in itertools.product(("plain", None, 1), dtypes):
        hidden, weight, target = random_problem((2, 7), 16, 50, dtype)
        bias, target[0, :3] = torch.randn(50).to(dtype).requires_grad_(), torch.tensor([49, 0, 3])
        for options in choices:
            labels = target.masked_fill(torch.arange(7) == 5, options.get("ignore_index", -100))
            with named(layout, dtype, options):
                pair = ours(suregrad.linear_cross_entropy), oracle.linear_cross_entropy
                check(*pair, hidden, weight, bias, labels, layout, **options)
        with named(layout, dtype, "token_stats"):
            pair = ours(suregrad.token_stats), oracle.token_stats
            check(*pair, hidden, weight, bias, target, layout, shift=1, logit_scale=-2.0)


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_every_option_on_an_uneven_split(backend):
    on_ranks(3, every_option, backend)


def soft_targets():
    hidden, weight, target = random_problem(7, 16, 50)
    sharded = spread(weight, 0)
    for call in (
        lambda: suregrad.token_logprobs(hidden, sharded, target[:, None]),
        lambda: suregrad.top_logprobs(hidden, sharded, 3),
        lambda: suregrad.linear_divergence(hidden, sharded, hidden, weight),
        lambda: suregrad.linear_divergence(hidden, weight, hidden, sharded),
        lambda: suregrad.linear_cross_entropy(hidden, sharded, torch.rand(7, 50)),
    ):
        with pytest.raises(NotImplementedError, match=r"vocabulary-parallel.*full_tensor"):
            call()


def test_soft_targets_are_refused_with_the_fix():
    on_ranks(2, soft_targets)


def hard_cases():
    for dtype, case in itertools.product((torch.float32, torch.bfloat16), ("confident", "offset")):
        hidden, weight, target = (x.detach() for x in random_problem(64, 32, 301, spread=1.0))
        if case == "confident":
            hidden = weight[target] / weight[target].square().sum(-1, keepdim=True) * 22
        else:
            hidden[:, 0], weight[:, 0] = 10.0, -10.0
        operands = (x.to(dtype).requires_grad_() for x in (hidden, weight, torch.zeros(301)))
        with named(dtype, case):
            check(
                suregrad.linear_cross_entropy, oracle.linear_cross_entropy, *operands, target, None
            )


def test_confident_tokens_and_a_common_offset():
    on_ranks(2, hard_cases)


def while_a_graph_is_captured():
    ours = functools.partial(suregrad.linear_cross_entropy, backend="portable")
    hidden, weight, target = random_problem(40, 16, 50)
    bias, target[:7] = torch.randn(50, requires_grad=True), -100
    operands = hidden, weight, bias, target, "plain"
    check(ours, oracle.linear_cross_entropy, *operands)  # the warm-up
    devices.is_capturing = lambda device: True
    label_checks.to_host = lambda numbers: pytest.fail("the host waited")
    check(ours, oracle.linear_cross_entropy, *operands)

    target[9] = 50 if dist.get_rank() == 1 else 0
    split = spread(weight, 0)
    loss = ours(hidden, split, target)
    assert loss.isnan()
    assert all(whole(x).isnan().any() for x in torch.autograd.grad(loss, (hidden, split)))
    assert suregrad.global_divisor([target], weight=torch.ones(50)).isnan()


def test_in_a_graph_one_ranks_bad_label_is_nan_on_all():
    on_ranks(2, while_a_graph_is_captured)


def bytes_sent():
    """The formula of docs/sharding.md. Nothing that is sent grows with the vocabulary."""
    tokens, width, ranks = 24, 16, dist.get_world_size()
    for vocab, layout, smoothing in itertools.product((50, 5000), (None, 0), (0.0, 0.1)):
        hidden, weight, target = random_problem(tokens, width, vocab, torch.bfloat16)
        hidden, weight = spread(hidden, layout), spread(weight, 0)
        with Collectives() as seen:
            suregrad.linear_cross_entropy(
                hidden, weight, target, label_smoothing=smoothing
            ).backward()
        sent = {kind: sum(size for _, size in calls) for kind, calls in seen.sent.items()}
        expected = {"allreduce": 64 + 4 * tokens * (4 + bool(smoothing) + width)}
        if layout is not None:
            expected["allgather"] = 2 * tokens * width // ranks
        assert sent == expected


def test_only_statistics_and_hidden_states_cross_ranks():
    on_ranks(2, bytes_sent)


def refusals():
    hidden, weight, target = random_problem(6, 8, 50)
    rank, sharded = dist.get_rank(), spread(weight, 0)
    for error, text, arguments, options in [
        (ValueError, "Shard.0. on a mesh", (hidden, spread(weight, 1), target), {}),
        (ValueError, "input.to_local", (spread(hidden, 0), weight, target), {}),
        (
            ValueError,
            "sharded as the weight",
            (hidden, sharded, target),
            {"linear_bias": weight[:, 0]},
        ),
        (ValueError, "no entry", (hidden, spread(weight[:1], 0), target), {}),
        (ValueError, "different labels", (hidden, sharded, target.roll(rank)), {}),
        (IndexError, r"Rank 1|target\[0\]", (hidden, sharded, target + 99 * rank), {}),
    ]:
        with pytest.raises(error, match=text):
            suregrad.linear_cross_entropy(*arguments, **options)
    with pytest.warns(suregrad.NoLabelsWarning):
        loss = suregrad.linear_cross_entropy(hidden * torch.nan, sharded, torch.full((6,), -100))
    loss.backward()
    assert loss == 0
    assert not whole(sharded.grad).any()


def test_what_is_not_supported_raises_on_every_rank():
    on_ranks(2, refusals, seconds=30)


def parallelized(model, mesh, logits_layout=None):
    """Megatron's plan, with sequence parallelism."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": tp.SequenceParallel(),
        "output": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=logits_layout),
    }
    for number in range(2):
        plan[f"layers.{number}.up"] = tp.ColwiseParallel(input_layouts=Shard(1))
        plan[f"layers.{number}.down"] = tp.RowwiseParallel(output_layouts=Shard(1))
    return tp.parallelize_module(model, mesh, plan)


def combined(data, context, tensor):
    from torch.distributed.tensor import Replicate

    mesh = init_device_mesh("cpu", (data, context, tensor), mesh_dim_names=("dp", "cp", "tp"))
    replicas = mesh["dp", "cp"]._flatten()
    at_data, at_context, _ = mesh.get_coordinate()

    def split(*tensors):
        """Context parallelism gives each rank an early and a late piece."""
        pieces = [x.chunk(data)[at_data].chunk(2 * context, 1) for x in tensors]
        return [torch.cat([x[at_context], x[-1 - at_context]], 1) for x in pieces]

    for way, last in itertools.product(
        ("linear", "chunked"), ([], ["output"], [["norm", "output"]])
    ):
        with named(way, last):
            model = Model()
            if tensor > 1:
                parallelized(model, mesh["tp"], Replicate() if way == "chunked" else None)
            shard(model, ["layers.0", "layers.1", *last], mesh=replicas)
            loss = suregrad.LinearCrossEntropyLoss(model.output)
            if way == "chunked":
                loss = suregrad.ChunkedLoss(model.output, nn.CrossEntropyLoss(reduction="sum"))

            def loss_of(tokens, labels, divisor, loss=loss, model=model):
                return loss(model(tokens), labels, divisor=divisor)

            check_training(model, Model(), loss_of, split, group=replicas)


@pytest.mark.parametrize("sizes", [(2, 1, 2), (2, 2, 1), (2, 2, 2)], ids=["tp", "cp", "tp and cp"])
@pytest.mark.sweep
def test_with_fsdp(sizes):
    on_ranks(sizes[0] * sizes[1] * sizes[2], combined, *sizes)


def one_of_four_fails():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    tokens, labels = batch(0)
    for error, text, bad in (
        (IndexError, "is 999", labels * 0 + 999),
        (ValueError, "target has shape", labels[1:]),
        (ValueError, "different labels", labels.flip(1)),
    ):
        model = shard(parallelized(Model(), mesh["tp"]), ["output"], mesh=mesh["dp"])
        loss = suregrad.LinearCrossEntropyLoss(model.output)
        with named(text), pytest.raises(error, match=text):
            loss(model(tokens), bad if dist.get_rank() == 3 else labels)


@pytest.mark.sweep
def test_with_fsdp_an_error_on_one_rank_crosses_both_dimensions():
    on_ranks(4, one_of_four_fails)
