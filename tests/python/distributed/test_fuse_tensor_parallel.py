"""fuse() on a head whose vocabulary is split among ranks, against one unfused process."""

import contextlib
import itertools

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import suregrad
from engine_setups import as_launched
from fusing import assert_same_gradients, kernel_calls
from ranks import Collectives, named, needs_sharding, on_ranks
from sharded import VOCAB, WIDTH, Model, batch, check_training, shard, whole
from support import assert_close

pytestmark = needs_sharding


def api():
    from torch.distributed import tensor
    from torch.distributed.tensor import parallel

    return tensor, parallel


class Head(Model):
    """`finish` takes the logits, within forward."""

    def forward(self, tokens, finish=lambda logits: logits):
        return super().forward(tokens, lambda hidden: finish(self.output(hidden)))


def parallelized(model, mesh, layout, sequence_parallel=False):
    tensor, tp = api()
    options = {
        "replicated": {"output_layouts": tensor.Replicate()},
        "replicated DTensor": {"output_layouts": tensor.Replicate(), "use_local_output": False},
        "sharded": {"use_local_output": False},
        "local": {},
    }[layout]
    plan = {"output": tp.ColwiseParallel(**options)}
    if sequence_parallel:
        split = tensor.Shard(1)
        plan["embed"] = tp.RowwiseParallel(input_layouts=tensor.Replicate(), output_layouts=split)
        plan["norm"] = tp.SequenceParallel()
        plan["output"] = tp.ColwiseParallel(input_layouts=split, **options)
        for number in range(2):
            plan[f"layers.{number}.up"] = tp.ColwiseParallel(input_layouts=split)
            plan[f"layers.{number}.down"] = tp.RowwiseParallel(output_layouts=split)
    return tp.parallelize_module(model, mesh, plan)


def fused(layout, strict=True, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return suregrad.fuse(
        parallelized(Head(), mesh, layout, **options), head="output", strict=strict
    )


def plain(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def capped_and_shifted(logits, labels):
    logits = (logits[:, :-1] / 3).tanh() * 3
    return F.cross_entropy(logits.mT, labels[:, 1:], reduction="none")


def entropy(logits, labels):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1) + logits.logcumsumexp(-1)[..., 9]


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


def written_through_a_view(logits, labels):
    view = logits.flatten(0, 1)
    logits.mul_(2)
    return F.cross_entropy(view, labels.flatten())


def written_through_its_part(logits, labels):
    (logits.to_local() if hasattr(logits, "to_local") else logits).mul_(2)
    return loss_of(logits, labels)


def from_cpp(logits, labels):
    with torch._C.DisableTorchFunctionSubclass():
        logits = logits * 2
    return loss_of(logits, labels)


def check(model, score, inside=False, tolerance=2e-5, autocast=False):
    exact, (tokens, labels) = Head().double(), batch(0)
    parallel = api()[1].loss_parallel() if model.needs_loss_parallel else contextlib.nullcontext()
    with parallel:
        with torch.autocast("cpu", enabled=autocast):
            if inside:
                found = plain(model(tokens, lambda logits: score(logits, labels)))
            else:
                found = plain(score(model(tokens), labels))
        found.backward(upstream := torch.randn(found.shape))
    expected = score(exact(tokens), labels)
    expected.backward(upstream.to(expected))
    assert_close(found, expected, tolerance)
    gradients = [whole(x.grad) for x in model.parameters()]
    assert_same_gradients(gradients, [x.grad for x in exact.parameters()], tolerance)


def made(layout, *args, **options):
    model = fused(layout, *args, **options)
    model.needs_loss_parallel = layout == "sharded"
    return model


def what_is_fused():
    def weighted(logits, labels):
        weight = torch.linspace(1, 2, VOCAB)
        return loss_of(logits, labels, weight=weight, reduction="sum", label_smoothing=0.1)

    def in_a_checkpoint(logits, labels):
        return checkpoint(loss_of, logits, labels, use_reentrant=False)

    cases = [
        *itertools.product(
            ("replicated", "sharded", "replicated DTensor"), (loss_of, capped_and_shifted, weighted)
        ),
        ("replicated", entropy),
        ("sharded", in_a_checkpoint),
        ("sharded", lambda logits, labels: entropy(plain(logits.float()[:, 1:]), labels)),
    ]
    for (layout, score), inside in itertools.product(cases, (False, True)):
        with named(layout, score, inside), kernel_calls() as calls:
            check(model := made(layout, sequence_parallel=inside), score, inside)
            report = suregrad.fusion_report(model)
            assert (report.calls, report.built, report.skipped) == (1, [], {})
            assert calls
    for layout in ("replicated", "sharded"):
        with named(layout, "autocast"):
            check(made(layout), loss_of, inside=True, tolerance=0.05, autocast=True)


def own_entries():
    model, exact, (tokens, _) = made("local"), Head().double(), batch(0)
    found, parts = model(tokens).logsumexp(-1), exact(tokens).chunk(dist.get_world_size(), -1)
    assert_close(found, parts[dist.get_rank()].logsumexp(-1), 2e-5)
    found.sum().backward()
    sum(each.logsumexp(-1).sum() for each in parts).backward()
    gradients = [whole(x.grad) for x in model.parameters()]
    assert_same_gradients(gradients, [x.grad for x in exact.parameters()])
    assert suregrad.fusion_report(model).calls == 1


def what_is_sent():
    """No logits cross ranks. Only a replicated output needs the weight, once."""
    tokens, labels = batch(0, rows=16)
    rows = -(-VOCAB // dist.get_world_size())
    for layout, gathers in (("sharded", []), ("replicated", [rows * WIDTH, rows])):
        model = made(layout)
        with Collectives() as seen:
            plain(model(tokens, lambda logits: loss_of(logits, labels))).backward()
        assert [size for size, _ in seen.sent["allgather"]] == gathers
        assert max(size for size, _ in seen.sent["allreduce"]) == tokens.numel() * WIDTH


def one_rank_reads():
    model, exact, (tokens, labels) = made("replicated"), Head().double(), batch(0)
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            logits = model(tokens)
            if dist.get_rank() == 0:
                assert_close(loss_of(logits, labels), loss_of(exact(tokens), labels), 2e-5)
                assert torch.equal(logits.argmax(-1), exact(tokens).argmax(-1))
        assert type(logits) is not torch.Tensor
    logits = made("sharded", strict=False)(tokens)
    assert isinstance(logits, api()[0].DTensor)
    assert (logits.placements, logits.shape) == ((api()[0].Shard(2),), (*tokens.shape, VOCAB))
    if dist.get_rank() == 0:
        with torch.no_grad():
            part = exact(tokens).chunk(dist.get_world_size(), -1)[0]
            assert_close(logits.to_local(), part, 2e-5)
            assert "DTensor" in repr(logits)


def what_is_built():
    for score in (
        lambda logits, labels: loss_of(logits * logits, labels),
        lambda logits, labels: loss_of(Twice.apply(logits.float()), labels),
        written_through_a_view,
        written_through_its_part,
        from_cpp,
    ):
        with named(score):
            with pytest.warns(suregrad.LogitsMaterializedWarning, match="tensor-parallel"):
                check(model := made("sharded", strict=False), score)
            assert suregrad.fusion_report(model).built
    tokens, labels = batch(0)
    loss = loss_of(logits := made("sharded")(tokens), labels)
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(loss, logits)

    tensor, tp = api()
    plan = {"output": tp.RowwiseParallel(input_layouts=tensor.Replicate())}
    model = tp.parallelize_module(Head(), init_device_mesh("cpu", (2,)), plan)
    model.needs_loss_parallel = False
    with pytest.warns(suregrad.LogitsMaterializedWarning):
        check(suregrad.fuse(model, head="output"), loss_of)
    assert "Shard(dim=1)" in suregrad.fusion_report(model).skipped["output"]


def with_lora():
    """The adapter's sum is not recorded for a DTensor, so only its layers' own hooks decide."""
    tensor, tp = api()
    model, exact, (tokens, labels) = Head("lora"), Head("lora").double(), batch(0)
    gathering = tp.ColwiseParallel(output_layouts=tensor.Replicate())
    plan = {"output.base": gathering, "output.b": gathering}
    tp.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    loss_of(suregrad.fuse(model, head="output", strict=True)(tokens), labels).backward()
    loss_of(exact(tokens), labels).backward()
    gradients = [whole(x.grad) for x in model.parameters()]
    assert_same_gradients(gradients, [x.grad for x in exact.parameters()])
    assert suregrad.fusion_report(model).calls == 1


def no_rows():
    tokens, labels = (x[:0] for x in batch(0))
    for layout in ("replicated", "sharded"):
        model = made(layout)
        plain(model(tokens, lambda logits: loss_of(logits, labels, reduction="sum"))).backward()
        assert not whole(model.output.weight.grad).any()


def compiled():
    for layout, inside in itertools.product(("replicated", "sharded"), (False, True)):
        with named(layout, inside), kernel_calls() as calls:
            model = made(layout)
            model.compile(backend="aot_eager")
            check(model, loss_of, inside)
            assert calls


def each_of(*checks):
    for each in checks:
        with named(each.__name__):
            each()


def test_replicated_and_sharded_logits():
    on_ranks(2, each_of, what_is_sent, one_rank_reads, own_entries, with_lora, no_rows)


@pytest.mark.sweep
def test_what_is_fused_and_what_is_built():
    on_ranks(2, each_of, what_is_fused, what_is_built, compiled, seconds=300)


def with_transformers(folder):
    import transformers

    as_launched()
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.distributed.DistributedConfig(tp_size=2)
    model, exact = load(folder, distributed_config=config), load(folder).double()
    assert hasattr(suregrad.fuse(model, strict=True).lm_head.weight, "placements")
    tokens = batch(0, rows=8)[0] % model.config.vocab_size
    with kernel_calls() as calls:
        model(tokens, labels=tokens).loss.backward()
    assert calls
    exact(tokens, labels=tokens).loss.backward()
    gradients = [whole(x.grad) for x in model.parameters()]
    assert_same_gradients(gradients, [x.grad for x in exact.parameters()])
    with torch.no_grad():
        assert_close(model(tokens).logits.logsumexp(-1), exact(tokens).logits.logsumexp(-1), 2e-5)
    assert type(suregrad.unfuse(model)(tokens).logits) is torch.Tensor


@pytest.mark.sweep
def test_transformers_own_tensor_parallelism(tmp_path):
    import setups

    setups.causal_lm(vocab_size=96, num_key_value_heads=2).save_pretrained(tmp_path)
    on_ranks(2, with_transformers, tmp_path)


def with_fsdp(thorough):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    units = ([], [["norm", "output"]]) if thorough else (["output"],)
    for layout, last, inside in itertools.product(("replicated", "sharded"), units, (False, True)):
        with named(layout, last, inside):
            model = Head()
            if inside:
                suregrad.fuse(model, head="output", strict=True)
            parallelized(model, mesh["tp"], layout, sequence_parallel=True)
            shard(model, ["layers.0", "layers.1", *last], mesh=mesh["dp"])
            if not inside:
                suregrad.fuse(model, head="output", strict=True)

            def loss(tokens, labels, divisor, model=model, inside=inside):
                def score(logits):
                    return plain(loss_of(logits, labels, reduction="sum")) / divisor

                return model(tokens, score) if inside else score(model(tokens))

            def split(*tensors):
                return [x.chunk(2)[mesh["dp"].get_local_rank()] for x in tensors]

            def evaluate(loss=loss):
                with torch.no_grad():
                    assert loss(*split(*batch(8)), 1).isfinite()

            check_training(model, Model(), loss, split, group=mesh["dp"], between=evaluate)
            report = suregrad.fusion_report(model)
            assert (report.calls, report.built, report.skipped) == (6, [], {})


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_with_fsdp(thorough):
    on_ranks(4, with_fsdp, thorough)
