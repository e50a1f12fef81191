"""Detours on several ranks, and the sharding check of `suregrad run`."""

import contextlib

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import faulty_kernels
import suregrad
from ranks import named, needs_sharding, on_ranks
from sharded import Model, batch, own_rows, shard
from suregrad.doctor.tools.script_steps import Script, check_script


def setup_of(model, call=None):
    tokens, labels = own_rows(*batch(0))

    def step():
        logits = (call or model)(tokens, model.output).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), reduction="none").mean()

    return call or model, step, torch.optim.AdamW(model.parameters(), 0.03)


def train(model, step, optimizer):
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(step())
        losses[-1].backward()
        optimizer.step()
    return [x.item() for x in losses]


def replicated():
    model = Model()
    return setup_of(model, DistributedDataParallel(model))


def sharded(head="untied", plan=("layers.0", "layers.1")):
    return setup_of(shard(Model(head), plan))


def one_faulty_rank():
    is_faulty = dist.get_rank() == 1
    for make in (replicated, sharded):
        healthy, setup = train(*make()), make()
        with named(make.__name__), contextlib.ExitStack() as stack:
            if is_faulty:
                stack.enter_context(faulty_kernels.zero_gradient_per_token())
            found = [stack.enter_context(x) for x in suregrad.preflight(*setup, cure=True).detours]
            assert len(found) == is_faulty
            assert train(*setup) == pytest.approx(healthy, rel=1e-4)


@needs_sharding
@pytest.mark.sweep
def test_a_fault_of_one_rank_is_cured_there():
    on_ranks(2, one_faulty_rank)


def plans_in_a_script(folder):
    script, own = folder / f"train_{dist.get_rank()}.py", f"sys.modules[{__name__!r}]"
    for head, plan, kinds in (
        ("borrowed", ["layers.0"], []),
        ("borrowed", ["embed", "layers.0"], ["bad_sharding"]),
        ("shared", ["embed", "layers.0"], ["bad_sharding"]),  # which FSDP itself may refuse
    ):
        script.write_text(f"import sys\n{own}.train(*{own}.sharded({head!r}, {plan}))")
        report = check_script(Script(script)).report
        assert [x.kind for x in report.errors] == kinds, str(report)
    assert '["layers.0"]' in report.findings[0].fix


@needs_sharding
@pytest.mark.sweep
def test_run_rejects_a_bad_plan_before_its_forward_crashes(tmp_path):
    on_ranks(2, plans_in_a_script, tmp_path)
