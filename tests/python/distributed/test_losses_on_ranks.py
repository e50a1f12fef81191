"""The loss functions leave no rank waiting: one has no rows, fails alone, or has other labels."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import oracle
import suregrad
from fusing import assert_same_gradients
from ranks import named, needs_sharding, on_ranks
from sharded import VOCAB, Model, batch, shard, whole
from support import assert_close, gradients_of, in_float64, random_problem
from suregrad import backends
from suregrad.backends import devices
from suregrad.distributed import world
from suregrad.losses import labels as label_checks

CULPRIT = 1


def is_culprit():
    return dist.get_rank() == CULPRIT


def raises_on_all(kind, text):
    return pytest.raises(kind, match=text if is_culprit() else f"(?s)^Rank {CULPRIT} .*{text}")


# ---- Data parallelism ----------------------------------------------------------------------------

SUMS = {
    "labels": lambda lib, x, w, y: lib.linear_cross_entropy(x, w, y, reduction="sum"),
    "statistics": lambda lib, x, w, y: sum(lib.token_stats(x, w, y)[:3]).sum(),
    "ids": lambda lib, x, w, y: lib.token_logprobs(x, w, y[..., None]).sum(),
    "teacher": lambda lib, x, w, y: lib.linear_divergence(
        x, w, x.detach(), w.detach().flip(0), reduction="sum"
    ),
}


def a_rank_without_rows_in_the_first_step(engine):
    tokens, labels = batch(0)
    for name, total in SUMS.items():
        model, exact = Model("shared"), Model("shared").double()
        call = DistributedDataParallel(model) if engine == "ddp" else shard(model, ["layers.0"])
        rows = slice(0 if is_culprit() else None)
        divisor = suregrad.global_divisor(labels[rows])

        def loss_of(lib, model, rows, hidden, total=total):
            return total(lib, hidden[rows], model.output.weight, labels[rows])

        with named(engine, name):
            (call(tokens, functools.partial(loss_of, suregrad, model, rows)) / divisor).backward()
            loss = exact(tokens, functools.partial(loss_of, oracle, exact, slice(None)))
            (loss / (labels >= 0).sum()).backward()
            found = [whole(x.grad) for x in model.parameters()]
            assert_same_gradients(found, [x.grad for x in exact.parameters()], 2e-5)


def a_bad_label_stops_every_loss_that_has_the_divisor(compiler):
    hidden, weight, target = random_problem((2, 4), 8, VOCAB)
    bad = target.masked_fill(torch.tensor([is_culprit(), False, False, False]), VOCAB)

    def linear(labels, divisor):
        return suregrad.linear_cross_entropy(hidden * 2, weight, labels, divisor=divisor)

    def of_logits(labels, divisor):
        return suregrad.cross_entropy((hidden @ weight.T).mT, labels, divisor=divisor)

    for loss in (linear, of_logits):
        compiled = torch.compile(loss, backend=compiler, fullgraph=True)
        for call in (loss, compiled):
            with named(loss.__name__, call is compiled):
                assert_close(call(target, suregrad.global_divisor(target)), loss(target, 8), 1e-6)
                with pytest.raises(IndexError, match=f"rank {CULPRIT} .* {VOCAB}"):
                    call(bad, suregrad.global_divisor([bad]))
    # A loss with a few classes of its own may share the divisor.
    suregrad.cross_entropy(hidden.mT, target % 8, divisor=suregrad.global_divisor([target]))


def the_divisor_is_sent_from_one_kind_of_device():
    """Else a rank with no targets would use gloo, while the others use NCCL."""
    with mock.patch.object(world, "device_for", wraps=world.device_for) as device_for:
        assert suregrad.global_divisor([] if is_culprit() else [torch.arange(6)]) == 3
    assert {call.args[1].type for call in device_for.call_args_list} == {"cpu"}
    with raises_on_all(TypeError, "dtype"):
        suregrad.global_divisor([torch.ones(3) if is_culprit() else torch.arange(3)])


def under_ddp(compiler):
    a_rank_without_rows_in_the_first_step("ddp")
    a_bad_label_stops_every_loss_that_has_the_divisor(compiler)
    the_divisor_is_sent_from_one_kind_of_device()


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_under_ddp(compiler):
    on_ranks(2, under_ddp, compiler)


# ---- A vocabulary that is split among the ranks --------------------------------------------------


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensor, dim=0):
    """No rank needs another for this."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    whole = DTensor.from_local(tensor.detach(), mesh(), [Replicate()], run_check=False)
    placed = whole if dim is None else whole.redistribute(placements=[Shard(dim)])
    return placed.requires_grad_(tensor.requires_grad)


def check(name, hidden, weight, bias, target, /, autocast=None, hidden_dim=None, **options):
    operands = {"input": hidden, "linear_weight": weight, "linear_bias": bias}
    exact = {key: in_float64(x, autocast) for key, x in operands.items()}
    given = {key: spread(x, hidden_dim if key == "input" else 0) for key, x in operands.items()}
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        found = getattr(suregrad, name)(**given, target=target, **options)
    options.pop("backend", None)
    expected = getattr(oracle, name)(**exact, target=target, **options)
    if name == "token_stats":
        assert torch.equal(found.argmax, expected[3])
        found, expected = torch.stack(found[:3]), torch.stack(expected[:3])
    infinite = expected.isinf()
    assert torch.equal(found[infinite].double(), expected[infinite])
    assert_close(found[~infinite], expected[~infinite], 2e-5)
    wanted = gradients_of(expected, exact)
    for key, gradient in gradients_of(found, given).items():
        assert_close(whole(gradient), wanted[key], 0.004 if autocast else 2e-5, key)


def a_shard_is_masked():
    hidden, weight, target = random_problem(9, 8, 50)
    lowest = torch.finfo(torch.float32).min
    for backend, masked, (mask, options) in itertools.product(
        ("native", "portable"),
        (slice(25, 50), slice(0, 27)),
        (
            (-math.inf, {}),
            (-math.inf, {"logit_scale": torch.rand(9) + 0.5}),
            (-math.inf, {"softcap": 5.0}),
            (math.inf, {"logit_scale": -1.0}),
            (lowest, {}),
            (lowest, {"logit_scale": 2.0}),
            (lowest, {"autocast": torch.bfloat16}),
        ),
    ):
        bias = torch.randn(50)
        bias[masked] = mask
        labels = target % 23 + (27 if masked.start == 0 else 0)
        labels[4] = -100
        operands = hidden, weight, bias.requires_grad_()
        with named(backend, masked, mask, options):
            check("linear_cross_entropy", *operands, labels, z_loss=0.1, backend=backend, **options)
            check("token_stats", *operands, labels, backend=backend, **options)
            if math.isinf(mask):  # a masked label's loss is infinite, but its gradients are not
                labels[0] = masked.start
                options = {"reduction": "none", "backend": backend, **options}
                check("linear_cross_entropy", *operands, labels, **options)


def too_few_rows():
    bias = torch.randn(50, requires_grad=True)
    for tokens, hidden_dim in ((1, 0), (0, 0), (0, None)):
        hidden, weight, target = random_problem(tokens, 8, 50)
        with named(tokens, hidden_dim):
            operands = hidden, weight, bias, target
            check("linear_cross_entropy", *operands, hidden_dim=hidden_dim, reduction="sum")
            check("token_stats", *operands, hidden_dim=hidden_dim)


def calls_that_differ():
    hidden, weight, _ = random_problem(4, 8, 50)
    usual = {"input": hidden, "linear_weight": spread(weight), "target": torch.tensor([5, 5, 5, 5])}
    for what, other in (
        # The first keeps the sum of label times position, the second its first three moments.
        ("labels", {"target": torch.tensor([7, 4, 5, 5])}),
        ("labels", {"target": torch.tensor([6, 2, 8, 4])}),
        ("labels", {"input": hidden[:3], "target": torch.tensor([5, 5, 5])}),
        ("labels", {"shift": 1}),
        ("weights", {"token_weight": torch.tensor([1, 1, 0, 1])}),
        ("weights", {"weight": torch.rand(50)}),
        ("options", {"label_smoothing": 0.1}),
        ("options", {"softcap": 30.0}),
        ("options", {"input": hidden.detach()}),
    ):
        with named(other), pytest.raises(ValueError, match=f"have different {what}"):
            suregrad.linear_cross_entropy(**usual | (other if is_culprit() else {}))
    with pytest.raises(ValueError, match="have different labels"):
        suregrad.token_stats(**usual | {"target": torch.tensor([0, 1, 2, 3]).roll(dist.get_rank())})


def one_rank_fails_its_checks():
    hidden, weight, target = random_problem(6, 8, 50)
    for function, dim, (kind, text, other) in itertools.product(
        (suregrad.linear_cross_entropy, suregrad.token_stats),
        (0, None),
        (
            (ValueError, "target has shape", {"target": target[1:]}),
            (TypeError, "target", {"target": target.double()}),
            (IndexError, "is 50", {"target": target * 0 + 50}),
            (ValueError, "input has shape", {"input": hidden[:, 1:]}),
            (TypeError, "input must be a tensor", {"input": None}),
            (ValueError, "softcap", {"softcap": -1.0}),
            (ValueError, "linear_bias", {"linear_bias": torch.zeros(7)}),
        ),
    ):
        usual = {"input": hidden, "linear_weight": spread(weight, dim), "target": target}
        with named(function.__name__, dim, other), raises_on_all(kind, text):
            function(**usual | (other if is_culprit() else {}))


def one_ranks_backend_fails():
    hidden, weight, target = random_problem(6, 8, 50)
    loss_of = functools.partial(suregrad.linear_cross_entropy, hidden, spread(weight), target)
    with raises_on_all(ValueError, "memory_budget"):
        loss_of(memory_budget=1 if is_culprit() else None)
    loss, native = loss_of(), backends.BACKENDS["native"]
    backward = mock.Mock(side_effect=suregrad.BackendError("no luck") if is_culprit() else None)
    with (
        mock.patch.object(native, "backward", backward),
        raises_on_all(suregrad.BackendError, "no luck"),
    ):
        loss.backward()


def the_doctor_accepts_it():
    model = nn.ParameterList(spread(x) for x in (torch.randn(50, 8), torch.randn(50)))
    hidden, _, target = random_problem(6, 8, 50)
    with torch.no_grad():
        model[1].to_local().sub_(math.inf if is_culprit() else 0)
    model[1].requires_grad_(False)
    report = suregrad.diagnose(
        model,
        lambda: suregrad.linear_cross_entropy(
            hidden.detach(), model[0], target % 25, linear_bias=model[1]
        ),
        steps=1,
    )
    assert report.ok, str(report)


def with_the_vote_on_an_accelerator():
    """As under NCCL, where the labels' one transfer brings the answer too."""
    hidden, weight, target = random_problem(6, 8, 50)
    devices.is_cpu = lambda device: False
    with mock.patch.object(label_checks, "to_host", wraps=label_checks.to_host) as to_host:
        suregrad.linear_cross_entropy(hidden, spread(weight), target).backward()
    assert ["failed_anywhere" in call.args[0] for call in to_host.call_args_list] == [True]
    calls_that_differ()
    one_rank_fails_its_checks()


def sharded():
    a_rank_without_rows_in_the_first_step("fsdp")
    a_shard_is_masked()
    too_few_rows()
    calls_that_differ()
    one_rank_fails_its_checks()
    one_ranks_backend_fails()
    the_doctor_accepts_it()
    with_the_vote_on_an_accelerator()


@needs_sharding
def test_under_fsdp_and_tensor_parallelism():
    on_ranks(2, sharded)
