"""fuse() inside TRL's real trainers, beside the same trainers on an unfused model."""

import gc
import sys

import pytest
import torch
import trl
from torch.distributed import get_rank
from torch.nn import functional as F
from trl.trainer import utils

import post_training
import suregrad
from fusing import Plain, assert_same_gradients, kernel_calls
from post_training import IS_OLD, load, save_model, tiles_of_trl, train, trainer
from ranks import named, needs_sharding, on_ranks
from support import assert_close, random_problem, run_python
from suregrad._core.patching import patched
from suregrad.fusion import record
from suregrad.fusion.head_call import Settings
from suregrad.fusion.trl import functions, patches

needs_new_trl = pytest.mark.skipif(IS_OLD, reason="this TRL has no chunked functions")
pytestmark = pytest.mark.filterwarnings("ignore", "error::suregrad.NotFusedWarning")


@pytest.fixture(autouse=True)
def nothing_is_fused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    gc.collect()
    for layer in [x for fusion in record.fusions() for x in (*fusion.layers, *fusion.places)]:
        suregrad.unfuse(layer)
    patches.update()


def check_trainer(name, folder, *, model=None, given=dict, tolerance=1e-4, **options):
    path, results = save_model(folder / "model", **(model or {})), []
    for fused in (False, True):
        student = suregrad.fuse(load(path), strict=True) if fused else load(path)
        made = trainer(name, student, folder, given=given(), **options)
        with kernel_calls() as ours, tiles_of_trl() as theirs:
            results.append(train(made))
        assert (bool(ours), bool(theirs)) == (fused, not fused and not IS_OLD)
    (expected, expected_logs), (moves, logs) = results
    assert any(each.any() for each in expected)
    assert_same_gradients(moves, expected, tolerance)
    assert logs == [pytest.approx(each, rel=tolerance, abs=tolerance / 5) for each in expected_logs]


CASES = [("SFT", {}), ("SFT", {"lora": True, "gradient_accumulation_steps": 2}), ("DPO", {})]
CASES += [("DPO", {"lora": True, "use_weighting": True}), ("KTO", {})]
if IS_OLD:
    CASES += [("SFT", {"packing": True, "max_seq_length": 8})]
else:
    CASES += [
        ("SFT", {"packing": True, "max_length": 16, "gradient_checkpointing": True}),
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"label_smoothing_factor": 0.1}),
        ("KTO", {"lora": True}),
        ("GRPO", {"beta": 0.1, "gradient_accumulation_steps": 2}),
        ("GRPO", {"lora": True, "top_entropy_quantile": 0.5, "num_iterations": 2}),
        ("RLOO", {"beta": 0.1}),
    ]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_trainer_runs_on_our_kernels_and_learns_and_logs_the_same(name, options, tmp_path):
    check_trainer(name, tmp_path, **options)


@needs_new_trl
@pytest.mark.parametrize(("beta", "lora"), [(0.0, False), (0.3, True), (1.0, False)])
@pytest.mark.sweep
def test_distillation_from_a_wider_teacher(beta, lora, tmp_path):
    capped = {"kind": "gemma2", "head_dim": 8, "final_logit_softcapping": 3.0}
    teacher = save_model(tmp_path / "teacher", seed=1, hidden_size=48, **capped)
    options = {"beta": beta, "lora": lora, "gradient_accumulation_steps": 2}
    given = lambda: {"teacher_model": load(teacher)}  # noqa: E731
    check_trainer("Distillation", tmp_path, model=capped, given=given, **options)


@needs_new_trl
@pytest.mark.parametrize(
    "model", [{"kind": "cohere", "logit_scale": 0.5}, {"kind": "phi"}], ids=str
)
def test_a_head_with_a_scale_or_a_bias(model, tmp_path):
    check_trainer("GRPO", tmp_path, model=model)


@needs_new_trl
def test_under_autocast_the_reference_model_agrees_with_its_copy(tmp_path):
    model = suregrad.fuse(load(save_model(tmp_path)))
    _, logs = train(trainer("DPO", model, tmp_path, bf16=True))
    assert logs[0]["rewards/chosen"] == logs[0]["rewards/rejected"] == 0


@needs_new_trl
def test_other_models_are_left_alone_and_unfuse_restores_trl(tmp_path):
    path = save_model(tmp_path)
    stock = dict(vars(utils)), trl.DPOTrainer.__init__, list(sys.meta_path)
    model = suregrad.fuse(load(path))
    with kernel_calls() as ours, tiles_of_trl() as theirs:
        train(trainer("SFT", load(path), tmp_path))
        assert theirs
        assert not ours
        theirs.clear()
        train(trainer("DPO", model, tmp_path, given={"ref_model": load(path)}))
        assert len(theirs) == 2  # the reference's, one a step
        assert ours
    suregrad.unfuse(model)
    assert (dict(vars(utils)), trl.DPOTrainer.__init__, sys.meta_path) == stock


@needs_new_trl
@pytest.mark.sweep
def test_trl_may_be_imported_after_fuse(tmp_path):
    run_python(
        "-c",
        f"""
import sys, suregrad, transformers
model = suregrad.fuse(transformers.AutoModelForCausalLM.from_pretrained({save_model(tmp_path)!r}))
assert "trl" not in sys.modules
import fusing, post_training
with fusing.kernel_calls() as ours, post_training.tiles_of_trl() as theirs:
    post_training.train(post_training.trainer("DPO", model, {str(tmp_path)!r}))
assert ours and not theirs
""",
    )


class _Changed:
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, top_p, temperature, chunk_size): ...


@needs_new_trl
@pytest.mark.parametrize(
    ("module", "name", "replacement"),
    [
        ("utils", "_ChunkedLogProbFunction", _Changed),
        ("utils", "_ChunkedLogProbFunction", None),
        ("utils", "add_fused_lm_head", lambda model: None),
        ("distillation_trainer", "_chunked_divergence_loss", _Changed.forward),
    ],
)
def test_a_trl_that_has_changed_is_warned_of_and_left_alone(module, name, replacement):
    assert trl.DistillationTrainer
    changed = sys.modules[f"trl.trainer.{module}"]
    with patched(changed, name, replacement):
        with pytest.warns(suregrad.NotFusedWarning, match=f"does not recognise .*{module}"):
            model = suregrad.fuse(Plain(), head="output")
        assert getattr(changed, name) is replacement
        suregrad.unfuse(model)


@needs_new_trl
@pytest.mark.parametrize("support", [False, True], ids=["", "support"])
@pytest.mark.parametrize("score", [False, True], ids=["", "score"])
def test_every_output_of_the_chunked_function(support, score):
    hidden, weight, targets = random_problem(30, 16, 400)
    bias, ids = torch.randn(400, requires_grad=True), torch.randint(400, (30, 6))
    targets[:10] = (hidden @ weight.T + bias).argmax(-1)[:10]
    ids[:, 0], ids[:, 3], ids[::2, 4:], ids[5, 1:] = targets, ids[:, 2], -1, -1
    given = hidden, weight, bias, targets, 0.7, 128, 9.0, 1.3, functions.OPTIONAL_OUTPUTS
    given += (ids if support else None, ids[:, 1:5] if score else None)
    ours = functions.log_probs(Settings(), *given)
    theirs = utils._ChunkedLogProbFunction.apply(*given)
    assert [x is None for x in ours] == [x is None for x in theirs]
    for mine, right in zip(ours, theirs, strict=True):
        if right is not None:
            assert (mine.dtype, mine.requires_grad) == (right.dtype, right.requires_grad)
            assert_close(mine, right, 2e-5)
        if right is not None and right.requires_grad:
            upstream, operands = torch.randn(right.shape), (hidden, weight, bias)
            found = [
                torch.autograd.grad(x, operands, upstream, retain_graph=True) for x in (mine, right)
            ]
            assert_same_gradients(*found)


def test_the_padding_of_a_head_is_not_scored():
    hidden, weight, targets = random_problem(30, 16, 400)
    bias, targets = torch.randn(400, requires_grad=True), targets % 333
    teacher = torch.randn(1, 30, 8), torch.randn(400, 8), torch.randn(400)
    log_probs = functions.log_probs(
        Settings(), hidden, weight, bias, targets, 1.0, 128, vocab_size=333
    )[0]
    divergence = functions.divergence_loss(
        Settings(),
        *(hidden[None], teacher[0], weight, teacher[1], torch.ones(1, 30), 0.0, None),
        *(bias, teacher[2]),
        vocab_size=333,
    )[0]
    s, t = (
        F.linear(*(x.double() for x in each))[..., :333].log_softmax(-1).view(30, -1)
        for each in ((hidden, weight, bias), teacher)
    )
    exact = s[range(30), targets], F.kl_div(s, t, reduction="batchmean", log_target=True)
    for mine, right in zip((log_probs, divergence), exact, strict=True):
        assert_close(mine, right, 2e-5)
        operands = hidden, weight, bias
        assert_same_gradients(
            *(torch.autograd.grad(x.sum(), operands, retain_graph=True) for x in (mine, right))
        )


def _sharded_steps(folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for dtype, tolerance in ((None, 1e-4), (torch.bfloat16, 0.05)):
        results, policy = [], MixedPrecisionPolicy(dtype, torch.float32)
        for fused in (False, True):
            model = suregrad.fuse(load(folder)) if fused else load(folder)
            utils.add_fused_lm_head(model)
            for unit in (*model.model.layers, model.lm_head, model):
                fully_shard(unit, mp_policy=policy)
            tokens = torch.arange(24).view(2, 12) * (3 + get_rank()) % post_training.VOCAB
            with named(dtype, fused), kernel_calls() as ours:
                model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss.backward()
                assert bool(ours) == fused
            results.append([x.grad.full_tensor() for x in model.parameters()])
        assert_same_gradients(results[1], results[0], tolerance)


@needs_new_trl
@needs_sharding
@pytest.mark.sweep
def test_a_head_that_fsdp_has_sharded(tmp_path):
    on_ranks(2, _sharded_steps, save_model(tmp_path))
