"""`DoctorCallback` in the transformers Trainer."""

import pytest
import torch
import transformers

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
