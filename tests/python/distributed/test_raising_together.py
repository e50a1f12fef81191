"""`world.raising_together`: an error on one rank is an error on all."""

from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import suregrad
from ranks import Collectives, named, on_ranks
from support import random_problem
from suregrad.backends import devices
from suregrad.distributed import world
from suregrad.losses import divisor
from suregrad.losses import labels as label_checks


def fails_on(culprits, group, error, elsewhere):
    """`elsewhere` is the type that the other ranks must raise."""
    rank, first = dist.get_rank(), min(culprits)
    with pytest.raises(Exception, match="no luck") as caught, world.raising_together(group):  # noqa: PT012
        if rank in culprits:
            raise error
    if rank in culprits:
        assert caught.value is error
    else:
        assert caught.type is elsewhere
        assert f"Rank {first} failed" in str(caught.value)
        assert type(error).__name__ in str(caught.value)


def on_every_kind_of_group():
    mesh = init_device_mesh("cpu", (2, 2))
    for group in (None, dist.group.WORLD, mesh, mesh.get_all_groups()):
        with named(group):
            fails_on({3}, group, IndexError("no luck"), IndexError)
            fails_on({1, 2}, group, KeyError("no luck"), RuntimeError)
            with Collectives() as seen, world.raising_together(group):
                pass
            assert seen.sent == {"allreduce": [(1, 8)] * len(world.groups_of(group))}
    if dist.get_rank() < 2:  # the other pair is not needed
        fails_on({0}, mesh.get_group(1), ValueError("no luck"), ValueError)


def with_the_vote_on_an_accelerator():
    """The loss's one transfer brings the answer, so the host waits no more than it would alone."""
    hidden, weight, target = random_problem(6, 8, 50)
    suregrad.linear_cross_entropy(hidden, weight, target, backend="portable")  # the first use
    devices.is_cpu = lambda device: False

    def score(labels):
        with world.raising_together():
            suregrad.linear_cross_entropy(hidden, weight, labels, backend="portable")

    with (
        mock.patch.object(label_checks, "to_host", wraps=label_checks.to_host) as to_host,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        score(target)
    assert all_reduce.call_count == to_host.call_count == 1
    assert "failed_anywhere" in to_host.call_args.args[0]

    culprit = dist.get_rank() == 2
    for error, text, bad in (
        (IndexError, "is 50", target * 0 + 50),
        (ValueError, "shape", target[1:]),
    ):
        with pytest.raises(error, match=text if culprit else f"Rank 2 .*{text}"):
            score(bad if culprit else target)


def every_case():
    on_every_kind_of_group()
    with_the_vote_on_an_accelerator()


def test_every_rank_raises_and_names_the_one_that_failed():
    on_ranks(4, every_case, seconds=60)


def test_one_process_raises_its_own_error():
    with pytest.raises(KeyError), world.raising_together():
        raise KeyError


@pytest.mark.parametrize(
    ("config", "preferred", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo", "mps", "cpu"),
    ],
)
def test_a_collective_uses_a_device_that_the_group_has(monkeypatch, config, preferred, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert world.device_for(None, torch.device(preferred)) == torch.device(expected)


@pytest.mark.parametrize(
    ("bound", "targets", "divisor_on", "vote_on"),
    [
        (None, "cpu", "cuda:3", "cuda:3"),
        (None, "cuda:1", "cuda:1", "cuda:3"),
        (torch.device("cuda:2"), "cpu", "cuda:2", "cuda:2"),
    ],
)
def test_a_default_group_on_gpus_uses_the_ranks_own_card(
    monkeypatch, bound, targets, divisor_on, vote_on
):
    """What `init_process_group()` gives where there is a GPU: NCCL alone, under no name."""
    monkeypatch.setattr(dist, "get_backend", lambda group=None: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    group = mock.Mock(bound_device_id=bound)
    assert divisor._sender(group, torch.device(targets)) == torch.device(divisor_on)
    assert world.Vote([group]).device == torch.device(vote_on)
