"""A model of transformers: `fuse`, `preflight`, and the Trainer with `DoctorCallback`."""

import tempfile

import torch
import transformers
from fixed import filled, labels

import suregrad
from suregrad.integrations.transformers import DoctorCallback

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 40}
config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
model = suregrad.fuse(filled(transformers.LlamaForCausalLM(config)), strict=True)
tokens = labels(0, 40, 4, 7)
optimizer = torch.optim.AdamW(model.parameters())
report = suregrad.preflight(model.eval(), lambda: model(tokens, labels=tokens).loss, optimizer)

before = model(tokens, labels=tokens).loss.item()
callback = DoctorCallback(steps=2, every=1, patience=3, save_to=None)
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, learning_rate=0.01, use_cpu=True, report_to=[], save_strategy="no"
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
    trainer.train()
after = model(tokens, labels=tokens).loss.item()
results = {"loss": before, "learnt": after < before - 0.01, "ok": [report.ok, callback.report.ok]}
