"""Faults that show only at the optimizer's step, on several ranks."""

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import suregrad
from ranks import named, needs_sharding, on_ranks
from sharded import Model, batch, own_rows, shard
from suregrad.doctor.tools.script_steps import Script, check_script


def loss_of(model, call):
    tokens, labels = own_rows(*batch(0))
    return F.cross_entropy(call(tokens, model.output).mT, labels)


def train(model, call, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, call).backward()
        optimizer.step()


def replicated(is_faulty):
    model, rate = Model(), 1e-5 * (1 + dist.get_rank() * is_faulty)
    return model, DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), rate)


def weights_that_part(is_faulty):
    model, call, optimizer = replicated(is_faulty)
    report = suregrad.diagnose(call, lambda: loss_of(model, call), optimizer)
    found = [(x.kind, x.severity, x.phase) for x in report.findings]
    assert found == [("ranks_disagree", "error", "optimizer")] * is_faulty, str(report)
    with suregrad.Monitor(model, optimizer):
        if is_faulty:
            with pytest.raises(suregrad.TrainingError, match="ranks_disagree"):
                train(model, call, optimizer)
        else:
            train(model, call, optimizer)


def weights_that_are_shared_after_the_step():
    model, call, optimizer = replicated(is_faulty=True)

    def step():
        train(model, call, optimizer, 1)
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)

    assert suregrad.diagnose(call, step, optimizer).ok


def unequal_rates():
    for is_faulty in (True, False):
        with named(is_faulty):
            weights_that_part(is_faulty)
    weights_that_are_shared_after_the_step()


@pytest.mark.sweep
def test_weights_that_part_at_the_step():
    on_ranks(2, unequal_rates)


def unequal_rates_in_a_script(folder):
    for is_faulty in (True, False):
        script, own = folder / f"train_{dist.get_rank()}.py", f"sys.modules[{__name__!r}]"
        script.write_text(f"import sys\n{own}.train(*{own}.replicated({is_faulty}))")
        kinds = [None] * 2
        dist.all_gather_object(kinds, [x.kind for x in check_script(Script(script)).report.errors])
        assert {*kinds[0], *kinds[1]} == ({"ranks_disagree"} if is_faulty else set())


@pytest.mark.sweep
def test_weights_that_part_in_a_script(tmp_path):
    on_ranks(2, unequal_rates_in_a_script, tmp_path)


def built_after_a_forward(reshards):
    model = shard(Model(), ["layers.0", "layers.1"])
    loss_of(model, model)
    if reshards:
        model.reshard()
    return model, model, torch.optim.AdamW(model.parameters())


def a_forward_before_the_optimizer():
    model, _, optimizer = built_after_a_forward(reshards=False)
    report = suregrad.diagnose(model, lambda: loss_of(model, model), optimizer)
    (finding,) = report.findings
    assert (finding.kind, "before any forward" in finding.fix) == ("not_in_optimizer", True)
    assert {x.partition(".")[0] for x in finding.parameters} == {"embed", "norm", "output"}
    model, _, optimizer = built_after_a_forward(reshards=False)
    with suregrad.Monitor(model, optimizer), pytest.raises(suregrad.TrainingError) as caught:
        train(model, model, optimizer)
    assert [(x.fix, x.parameters) for x in caught.value.report.findings] == [
        (finding.fix, finding.parameters)
    ]
    model, _, optimizer = built_after_a_forward(reshards=True)
    assert not suregrad.diagnose(model, lambda: loss_of(model, model), optimizer).findings
    with suregrad.Monitor(model, optimizer):
        train(model, model, optimizer)


@needs_sharding
@pytest.mark.sweep
def test_an_optimizer_that_was_built_while_fsdp_was_gathered():
    on_ranks(2, a_forward_before_the_optimizer)


def a_forward_before_the_optimizer_in_a_script(folder):
    for reshards in (False, True):
        script, own = folder / f"train_{dist.get_rank()}.py", f"sys.modules[{__name__!r}]"
        script.write_text(f"import sys\n{own}.train(*{own}.built_after_a_forward({reshards}))")
        report = check_script(Script(script)).report
        assert ["before any forward" in x.fix for x in report.errors] == [True] * (not reshards), (
            str(report)
        )


@needs_sharding
@pytest.mark.sweep
def test_such_an_optimizer_in_a_script(tmp_path):
    on_ranks(2, a_forward_before_the_optimizer_in_a_script, tmp_path)
