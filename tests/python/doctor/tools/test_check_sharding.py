"""`check_sharding` beside what really happens, and the doctor on several ranks."""

import contextlib
import itertools
import json
import re
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import suregrad
from fusing import assert_same_gradients
from ranks import named, needs_sharding, on_ranks
from sharded import Model, batch, check_training, own_rows, shard, whole
from suregrad.distributed import fsdp

NAMES = ["embed", "layers.1", "norm", "output"]


def partitions(names):
    if not names:
        yield []
        return
    for rest in partitions(names[1:]):
        yield [names[:1], *rest]
        for at, unit in enumerate(rest):
            yield [*rest[:at], [names[0], *unit], *rest[at + 1 :]]


def every_plan():
    for count in range(len(NAMES) + 1):
        for chosen in itertools.combinations(NAMES, count):
            yield from partitions(list(chosen))


def stock_loss(model, call=None):
    def loss_of(tokens, labels, divisor):
        logits = (model if call is None else call)(tokens, model.output)
        return F.cross_entropy(logits.mT, labels, reduction="sum") / divisor

    return loss_of


def trains_properly(kind, plan):
    with contextlib.suppress(AssertionError, RuntimeError, ValueError):
        model = shard(Model(kind), plan)
        check_training(model, Model(kind), stock_loss(model))
        return True
    return False


def suggested(finding):
    return json.loads(re.search(r"last: (\[.*?\])\.", finding.fix)[1])


def verdicts(kind):
    rejected, proven = 0, []
    for plan in every_plan():
        with named(plan):
            report = suregrad.check_sharding(Model(kind), plan)
            assert report.ok == trains_properly(kind, plan), str(report)
            assert report.ok == suregrad.check_sharding(shard(Model(kind), plan)).ok
            rejected += not report.ok
            for better in map(suggested, report.findings):
                assert better in proven or trains_properly(kind, better)
                proven.append(better)
    assert (rejected == 0) == (kind == "untied")


@needs_sharding
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["untied", "shared", "borrowed"])
def test_it_accepts_exactly_the_plans_that_train_properly(kind):
    assert len(list(every_plan())) == 52
    on_ranks(2, verdicts, kind)


@pytest.mark.parametrize(
    ("plan", "text", "better"),
    [
        (["ouptut"], "Did you mean 'output'", ["output"]),
        (["norm", ["embed", "norm"]], "norm is in the plan twice", ["norm", "embed"]),
        (["layers", "norm"], "no forward", ["norm"]),
    ],
)
def test_bad_names(plan, text, better):
    (finding,) = suregrad.check_sharding(Model(), plan).findings
    assert (finding.kind, suggested(finding)) == ("bad_sharding", better)
    assert text in finding.message


@pytest.mark.parametrize("plan", ["embed", [3], [[]]])
def test_a_plan_of_the_wrong_form(plan):
    with pytest.raises(TypeError, match="plan"):
        suregrad.check_sharding(Model(), plan)


def test_a_forward_that_reads_the_embedding_itself():
    class Direct(Model):
        def forward(self, tokens):
            return self.unembed(super().forward(tokens).to(self.norm.weight.dtype))

        def unembed(self, hidden):
            return hidden @ self.embed.weight.T

    assert suregrad.check_sharding(Direct(), ["norm"]).ok
    assert suregrad.check_sharding(Direct(), ["embed"]).findings[0].parameters == ["embed.weight"]


class Unembedding(Model):
    def forward(self, tokens):
        return super().forward(tokens) @ self.table.T

    @property
    def table(self):
        return self.embed.weight


class Inheriting(Unembedding):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


class Indexing(Model):
    def forward(self, tokens):
        last = self.layers[-1]
        return super().forward(tokens) @ last.up.weight.T


class Unhooked(Model):
    def forward(self, tokens):
        return self.norm(self.layers[0].forward(self.embed(tokens)))


@pytest.mark.parametrize(
    ("kind", "bad", "good"),
    [
        (Unembedding, ["embed"], ["norm"]),
        (Inheriting, ["embed"], ["norm"]),
        (Indexing, ["layers.1"], ["layers.0"]),
        (Unhooked, ["layers.0"], ["layers.0.up", "norm"]),
    ],
)
def test_other_ways_to_reach_into_a_unit(kind, bad, good):
    assert not suregrad.check_sharding(kind(), bad).ok
    assert suregrad.check_sharding(kind(), good).ok


def test_the_fast_path_of_torchs_encoder_reads_no_foreign_weight():
    layer = torch.nn.TransformerEncoderLayer(4, 2)
    assert suregrad.check_sharding(layer, ["self_attn", "linear1", "norm1"]).ok
    assert not suregrad.check_sharding(layer, ["self_attn.out_proj"]).ok


def test_a_tie_that_was_undone():
    from setups import causal_lm, language

    model = causal_lm(tie_word_embeddings=True)
    assert suregrad.check_sharding(model).ok
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for report in (suregrad.check_sharding(model, []), suregrad.diagnose(*language(model))):
        (finding,) = report.findings
        assert finding.kind == "bad_sharding"
        assert finding.parameters == ["model.embed_tokens.weight", "lm_head.weight"]
    assert suregrad.check_sharding(causal_lm(tie_word_embeddings=False)).ok


def ties_under_fsdp():
    model = shard(Model(), ["embed"])
    if all(unit.records_ties for unit in fsdp.units_in(model)):
        assert suregrad.check_sharding(model).unchecked == []
    with mock.patch.object(fsdp.Unit, "records_ties", False):
        report = suregrad.check_sharding(model)
        assert suregrad.check_sharding(Model(), ["embed"]).unchecked == []
    (unchecked,) = report.unchecked
    assert report.ok
    assert "does not record which weights were tied" in unchecked


@needs_sharding
@pytest.mark.sweep
def test_ties_are_left_unchecked_where_fsdp_forgets_them():
    on_ranks(2, ties_under_fsdp)


def diagnosed(model, call=None, seed=0):
    tokens, labels = own_rows(*batch(seed))
    loss_of, optimizer = stock_loss(model, call), torch.optim.AdamW(model.parameters())
    called = model if call is None else call
    return suregrad.diagnose(called, lambda: loss_of(tokens % 7, labels, 9), optimizer)


def kinds(report):
    return [finding.kind for finding in report.findings]


def doctor_under_ddp():
    wrapper = DistributedDataParallel(model := Model())
    assert kinds(diagnosed(model, wrapper, seed=1)) == []
    check_training(model, Model(), stock_loss(model, wrapper))
    assert kinds(report := diagnosed(model)) == ["ranks_disagree"], str(report)
    assert "ddp.module" in report.findings[0].fix
    model.norm.weight.data += dist.get_rank()
    (finding,) = suregrad.check_sharding(wrapper).findings
    assert (finding.kind, finding.parameters) == ("ranks_disagree", ["module.norm.weight"])


def test_the_doctor_under_ddp():
    on_ranks(2, doctor_under_ddp)


def doctor_under_fsdp():
    from faults import Breaking

    plan = ["layers.0", "layers.1", ["norm", "output"]]
    for fused in (False, True):
        model = shard(Model(), plan)
        before = list(map(whole, model.parameters()))
        report = diagnosed(suregrad.fuse(model, head="output") if fused else model, seed=1)
        assert (report.ok, report.findings, report.unchecked) == (True, [], []), str(report)
        assert_same_gradients(list(map(whole, model.parameters())), before, 0)
        check_training(model, Model(), stock_loss(model))

    with Breaking("aten.tanh_backward.default" * dist.get_rank()):
        report = diagnosed(shard(Model(), plan))
    assert kinds(report) == ["wrong_result"], str(report)
    assert "layers.1.up.weight" in report.findings[0].parameters

    (finding,) = diagnosed(shard(Model(), plan, root=False)).findings
    assert (finding.kind, finding.parameters) == ("bad_sharding", ["embed.weight"])


@needs_sharding
def test_the_doctor_under_fsdp():
    on_ranks(2, doctor_under_fsdp)


def monitor_under_fsdp():
    """Rank 1's shard of the embedding's gradient is zero, and then only rank 0's holds a NaN."""
    model, (tokens, labels) = shard(Model(), []), own_rows(*batch(0))
    optimizer = torch.optim.AdamW(model.parameters())
    suregrad.Monitor(model, optimizer)
    for _ in range(5):
        optimizer.zero_grad()
        stock_loss(model)(tokens % 7, labels, 9).backward()
        optimizer.step()
    model.embed.weight.grad.to_local()[0, 0] = 0.0 if dist.get_rank() else torch.nan
    with pytest.raises(suregrad.TrainingError, match="non_finite"):
        optimizer.step()


@needs_sharding
def test_a_monitor_judges_all_shards_together():
    on_ranks(2, monitor_under_fsdp)
