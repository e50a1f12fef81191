"""Whatever goes wrong on one rank alone, `diagnose` and `Monitor` tell every rank."""

import contextlib
import warnings

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import suregrad
from ranks import named, needs_sharding, on_ranks
from sharded import Block, Model, batch, check_training, own_rows, shard, whole

CULPRIT = 1


def wrapped(engine):
    """The model, and what to call."""
    model = Model()
    if engine == "ddp":
        return model, DistributedDataParallel(model)
    if engine == "ddp on its own group":
        return model, DistributedDataParallel(model, process_group=dist.new_group())
    if engine.startswith("fsdp1"):
        return model, FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=torch.device("cpu"),
            use_orig_params=engine == "fsdp1",
        )
    names = ("replicate", "shard")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if engine == "hsdp" else None
    return shard(model, ["layers.0", "layers.1"], mesh=mesh), model


def loss_of(model, call, tokens, labels, divisor=9):
    return F.cross_entropy(call(tokens, model.output).mT, labels, reduction="sum") / divisor


def no_luck(*arguments):
    raise KeyError("no luck")


class Step:
    """A healthy step, but for one fault on the culprit."""

    def __init__(self, engine, fault, is_whole):
        (self.model, self.call), self.is_whole = wrapped(engine), is_whole
        self.fault = fault if dist.get_rank() == CULPRIT else None
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if self.fault == "forward raises":
            self.model.layers[0].down.register_forward_hook(no_luck)
        if self.fault == "backward raises":
            self.model.layers[1].up.register_full_backward_hook(no_luck)
        if self.fault == "optimizer raises":
            self.optimizer.register_step_pre_hook(no_luck)

    def __call__(self):
        loss = loss_of(self.model, self.call, *own_rows(*batch(0)))
        if self.fault == "loss raises":
            no_luck()
        if self.fault in ("constant", "constant leaf"):
            loss = torch.zeros((), requires_grad=self.fault == "constant leaf")
        if self.fault == "extra collective":
            dist.broadcast(torch.zeros(1), 0)
        if not self.is_whole:
            return loss
        loss.backward()
        self.optimizer.step()
        return self.optimizer.zero_grad()

    def diagnose(self):
        steps = 0 if self.fault == "bad argument" else 1
        return suregrad.diagnose(self.call, self, self.optimizer, steps=steps)


def a_healthy_step_passes_and_is_undone(engine):
    step = Step(engine, None, is_whole=False)
    before = list(map(whole, step.model.parameters()))
    with named(engine):
        report = step.diagnose()
        assert not report.findings, str(report)
        assert report.verified["rank"] == dist.get_world_size()
        assert all(map(torch.equal, map(whole, step.model.parameters()), before))


def errors_are_raised_on_all(engine):
    for fault, is_whole, own_type, other_type, text in [
        ("forward raises", False, KeyError, RuntimeError, "no luck"),
        ("loss raises", True, KeyError, RuntimeError, "no luck"),
        ("backward raises", False, KeyError, RuntimeError, "no luck"),
        ("optimizer raises", False, KeyError, RuntimeError, "no luck"),
        ("bad argument", False, ValueError, ValueError, "steps"),
    ]:
        step = Step(engine, fault, is_whole)
        kind, text = (own_type, text) if step.fault else (other_type, f"^Rank {CULPRIT} .*{text}")
        with named(engine, fault), pytest.raises(kind, match=text):
            step.diagnose()


def missed_collectives_are_reported_on_all(engine):
    for fault, is_whole in [
        ("constant", True),
        ("constant leaf", False),
        ("extra collective", True),
    ]:
        with named(engine, fault):
            report = Step(engine, fault, is_whole).diagnose()
            found = [x for x in report.errors if x.kind == "ranks_disagree"]
            assert ["would hang" in x.message for x in found] == [True], str(report)
            assert (
                fault == "extra collective" or f"Rank {CULPRIT} came to the end" in found[0].message
            )


def training_goes_on_after_a_constant_loss(engine):
    step = Step(engine, "constant", is_whole=False)
    with named(engine):
        report = step.diagnose()
        assert {x.kind for x in report.errors} == {"no_gradient", "ranks_disagree"}, str(report)
        check_training(step.model, Model(), lambda *given: loss_of(step.model, step.call, *given))


def train(model, call, optimizer, steps=1, before_step=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, call, *own_rows(*batch(0))).backward()
        before_step()
        optimizer.step()


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def monitors_stop_together(engine):
    for fault, kind in (("gradient", "non_finite"), ("update", "update_lost")):
        model, call = wrapped(engine)
        is_culprit = dist.get_rank() == CULPRIT
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        before = list(map(whole, model.parameters()))

        def spoil(model=model, fault=fault, is_culprit=is_culprit):
            gradients = [x.grad for x in model.parameters() if x.grad is not None]
            for gradient in gradients if is_culprit else ():
                local(gradient).mul_(torch.nan if fault == "gradient" else 1e-20)

        with named(engine, fault), suregrad.Monitor(model, optimizer, patience=2):
            with pytest.raises(suregrad.TrainingError) as caught:
                train(model, call, optimizer, 9, spoil)
            (finding,) = caught.value.report.findings
            assert finding.kind == kind
            if fault == "gradient":
                assert all(map(torch.equal, map(whole, model.parameters()), before))
            else:
                assert finding.message.startswith(f"On rank {CULPRIT}") != is_culprit


def a_monitor_waits_for_no_rank_that_will_not_come():
    for case in ("uneven inputs", "another pace", "one rank"):
        model, call = wrapped("ddp")
        optimizer, rank = torch.optim.SGD(model.parameters(), 0.1), dist.get_rank()
        with named(case), contextlib.ExitStack() as stack:
            if case != "one rank" or rank == 0:
                every = 1 + rank * (case == "another pace")
                stack.enter_context(suregrad.Monitor(model, optimizer, every=every))
            if case == "uneven inputs":
                stack.enter_context(call.join())
            train(model, call, optimizer, 2 + rank * (case == "uneven inputs"))


def every_fault(*engines):
    for engine in engines:
        errors_are_raised_on_all(engine)
        missed_collectives_are_reported_on_all(engine)
        monitors_stop_together(engine)
        if engine.startswith("fsdp1"):
            a_healthy_step_passes_and_is_undone(engine)
        else:
            training_goes_on_after_a_constant_loss(engine)
    if "ddp" in engines:
        a_monitor_waits_for_no_rank_that_will_not_come()


def test_under_ddp():
    on_ranks(2, every_fault, "ddp")


@needs_sharding
@pytest.mark.sweep
def test_under_fsdp():
    on_ranks(2, every_fault, "fsdp")


@needs_sharding
@pytest.mark.sweep
def test_under_fsdp1():
    on_ranks(2, every_fault, "fsdp1", "fsdp1 with flat parameters")


@needs_sharding
@pytest.mark.sweep
def test_on_groups_other_than_the_default():
    on_ranks(4, every_fault, "hsdp", "ddp on its own group", seconds=240)


def batches_of_ranks(engine, is_same):
    model, call = wrapped(engine)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(number):
        tokens, labels = batch(number)
        rows = (tokens, labels) if is_same else own_rows(tokens, labels)
        return loss_of(model, call, *rows)

    report = suregrad.diagnose(model, lambda: loss(0), optimizer)
    assert [x.kind for x in report.findings] == ["suspect_setup"] * is_same, str(report)
    assert report.verified["gradient slope"] == report.verified["parameter"], str(report)
    with suregrad.Monitor(model, optimizer), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", suregrad.TrainingWarning)
        for number in range(1, 4):
            optimizer.zero_grad()
            loss(number).backward()
            optimizer.step()
    assert sum("Every rank got the same batch" in str(x.message) for x in caught) == is_same


def both_kinds_of_batches(engine):
    for is_same in (False, True):
        batches_of_ranks(engine, is_same)


@pytest.mark.parametrize(
    "engine", ["ddp", pytest.param("fsdp2", marks=[needs_sharding, pytest.mark.sweep])]
)
def test_ranks_that_all_get_the_same_batch(engine):
    on_ranks(2, both_kinds_of_batches, engine)


def wrong_gradient_under(engine):
    model, call = wrapped(engine)

    def negate(module, inputs, output):
        output.register_hook(lambda gradient: -gradient)

    model.layers[0].register_forward_hook(negate)
    report = suregrad.diagnose(model, lambda: loss_of(model, call, *own_rows(*batch(0))), steps=1)
    if engine == "fsdp1":
        assert any("slope was not measured" in line for line in report.unchecked), str(report)
        assert not any("itself failed" in line for line in report.unchecked), str(report)
    else:
        (finding,) = report.findings
        assert finding.kind == "wrong_gradient"
        assert "layers.0.up.weight" in finding.parameters
        assert "layers.1.up.weight" not in finding.parameters


@needs_sharding
@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "fsdp1"])
def test_each_rank_measures_the_slope_of_its_own_loss(engine):
    on_ranks(2, wrong_gradient_under, engine)
