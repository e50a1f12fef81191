"""`DoctorCallback` in the transformers Trainer."""

import pytest
import torch
import transformers
from torch.nn import functional as F

import faulty_kernels
import post_training
import suregrad
from setups import causal_lm, tokens_for, with_lora
from suregrad.integrations.transformers import DoctorCallback


def trainer(folder, *callbacks, kind=transformers.Trainer, **options):
    torch.manual_seed(0)
    model = with_lora(causal_lm(), lora_dropout=0.1)
    data = [{"input_ids": row, "labels": row} for row in tokens_for(model, (16, 12))]
    settings = {"max_steps": 6, "per_device_train_batch_size": 2, "warmup_steps": 2, **options}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **settings
    )
    return kind(model, arguments, train_dataset=data, callbacks=list(callbacks))


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "bf16": True}])
def test_the_callback_changes_nothing_in_a_healthy_run(tmp_path, options):
    callback, weights = DoctorCallback(), []
    for callbacks in ([], [callback]):
        run = trainer(tmp_path, *callbacks, **options)
        run.train()
        weights.append(list(run.model.parameters()))
    assert callback.report.ok
    assert all(map(torch.equal, *weights))


def test_the_callback_sees_a_custom_loss_before_step_1(tmp_path):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, *given, **options):
            return model(**inputs).loss * 0

    run = trainer(tmp_path, DoctorCallback(), kind=Custom)
    with pytest.raises(suregrad.PreflightError, match="zero_gradient"):
        run.train()
    assert run.state.global_step == 0


@pytest.mark.sweep
def test_the_callback_cures_a_faulty_kernel(tmp_path):
    class PerToken(transformers.Trainer):
        def compute_loss(self, model, inputs, *given, **options):
            logits = model(inputs["input_ids"]).logits[:, :-1].flatten(0, 1)
            labels = inputs["labels"][:, 1:].flatten()
            return F.cross_entropy(logits, labels, reduction="none").mean()

    healthy = trainer(tmp_path, kind=PerToken)
    healthy.train()
    cured = trainer(tmp_path, callback := DoctorCallback(cure=True), kind=PerToken)
    with faulty_kernels.zero_gradient_per_token():
        cured.train()
    (detour,) = callback.report.detours
    detour.remove()
    torch.testing.assert_close(*(list(x.model.parameters()) for x in (cured, healthy)))


def test_the_callback_goes_on_watching(tmp_path):
    class Spoiler(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 3:
                model.get_input_embeddings().weight.data.fill_(torch.nan)

    run = trainer(tmp_path, DoctorCallback(), Spoiler())
    with pytest.raises(suregrad.TrainingError, match="non_finite"):
        run.train()
    assert run.state.global_step == 3
    assert all(x.isfinite().all() for x in run.model.parameters() if x.requires_grad)


def _grpo_rewards(flat_steps):
    """A reward that is the same for all completions in the given steps, from 0."""
    calls = []

    def reward(completions, **ignored):
        calls.append(len(completions))
        flat = len(calls) - 1 in flat_steps
        return [0.0 if flat else float(n % 2) for n in range(len(completions))]

    return reward


def _post_train(name, folder, callbacks, flat_steps=(), **options):
    model = suregrad.fuse(post_training.load(post_training.save_model(folder / "model")))
    given = {"callbacks": callbacks}
    if name in ("GRPO", "RLOO"):
        given["reward_funcs"] = _grpo_rewards(flat_steps)
    if name == "Distillation":
        given["teacher_model"] = post_training.save_model(folder / "teacher", seed=1)
    made = post_training.trainer(name, model, folder, given=given, **options)
    return *post_training.train(made), made.state.num_input_tokens_seen


_TRL_CASES = [("SFT", {"lora": True}), ("DPO", {}), ("KTO", {})]
if not post_training.IS_OLD:
    _TRL_CASES += [("RLOO", {"gradient_accumulation_steps": 2}), ("Distillation", {"beta": 0.5})]
    _TRL_CASES += [("GRPO", {"flat_steps": (0, 2, 3, 4, 5), "max_steps": 7})]


@pytest.mark.filterwarnings("ignore", "error::suregrad.TrainingWarning")
@pytest.mark.parametrize(("name", "options"), _TRL_CASES, ids=str)
@pytest.mark.sweep
def test_in_trl_it_changes_no_weight_metric_or_counter(name, options, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    callback = DoctorCallback()
    expected, *expected_records = _post_train(name, tmp_path, [], **options)
    moves, *records = _post_train(name, tmp_path, [callback], **options)
    assert callback.report.ok
    assert not any("suregrad" in str(each) for each in callback.report.unchecked)
    assert all(map(torch.equal, moves, expected))
    assert records == expected_records


@pytest.mark.skipif(post_training.IS_OLD, reason="this TRL has no GRPO")
def test_rewards_that_never_differ_are_warned_of(tmp_path):
    with pytest.warns(suregrad.TrainingWarning, match="Every advantage has been zero for 2 steps"):
        _post_train("GRPO", tmp_path, [DoctorCallback()], flat_steps=(0, 1))


@pytest.mark.parametrize("uses_count", [False, True])
@pytest.mark.sweep
def test_the_callback_sees_how_micro_batches_are_weighted(tmp_path, uses_count):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits, labels = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
            total = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
            return total / (12 if uses_count else (labels != -100).sum())

    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "max_steps": 1}
    run = trainer(tmp_path, callback := DoctorCallback(steps=1), kind=Custom, **options)
    short, long = run.train_dataset[:2]
    short["labels"] = short["labels"].masked_fill(torch.arange(12) < 11, -100)
    run.train_dataset = [short, long]
    run.train()
    assert [x.kind for x in callback.report.findings] == ["bad_accumulation"] * (not uses_count)


def test_the_callback_sees_labels_that_the_data_has_shifted(tmp_path):
    run = trainer(tmp_path, callback := DoctorCallback(steps=1), max_steps=1)
    for row in run.train_dataset:
        row["labels"] = row["labels"].roll(-1)
    run.train()
    assert [x.kind for x in callback.report.findings] == ["bad_labels"]
