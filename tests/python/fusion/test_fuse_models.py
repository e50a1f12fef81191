"""A fused model among the tools that people use with it."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import suregrad
from fusing import Plain, assert_same_gradients, check_fused, fused_copy, kernel_calls, outcome
from setups import VOCAB, adamw, causal_lm, tokens_for, with_lora, zero_nll_backward
from support import assert_close, at_an_odd_address

pytestmark = pytest.mark.filterwarnings("error::suregrad.LogitsMaterializedWarning")
TOKENS = torch.arange(24).view(2, 12) * 7 % 23


def own_loss(model):
    return model(TOKENS, labels=TOKENS).loss


def outer_loss(model):
    return F.cross_entropy(model(TOKENS).logits[:, :-1].mT, TOKENS[:, 1:])


def is_fused(model):
    return type(model(TOKENS).logits) is not torch.Tensor


def misaligned(model):
    for parameter in model.parameters():
        parameter.data = at_an_odd_address(parameter)
    return model


def stirred(model):
    """LoRA's B starts at zero, which would hide it."""
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("first", ["fuse", "peft"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.3},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["attention", "head", "saved head"],
)
def test_peft(first, options):
    base = causal_lm()
    stock = stirred(with_lora(copy.deepcopy(base), **options))
    fused = (
        stirred(with_lora(fused_copy(base), **options)) if first == "fuse" else fused_copy(stock)
    )
    check_fused(stock, own_loss, fused, exact=torch.float32)
    assert is_fused(fused)
    with fused.disable_adapter():
        assert_close(own_loss(fused), own_loss(base), 2e-5)
    assert_close(own_loss(fused.merge_and_unload()), own_loss(stock.merge_and_unload()), 2e-5)


def test_lora_on_the_head_of_a_bfloat16_model():
    stock = stirred(with_lora(causal_lm().bfloat16(), target_modules=["lm_head"]))
    check_fused(stock, own_loss, exact=torch.float32, tolerance=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_tied_weights(reentrant):
    model = causal_lm(tie_word_embeddings=True, use_cache=False)
    fused = fused_copy(model)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_fused(model, own_loss, fused)
    assert fused.lm_head.weight is fused.get_input_embeddings().weight


@pytest.mark.parametrize("loss_of", [own_loss, outer_loss])
@pytest.mark.parametrize("what", ["layers", "model", "loss", "fullgraph"])
@pytest.mark.sweep
def test_compile(what, loss_of):
    torch.compiler.reset()
    model = causal_lm("gemma2", head_dim=8, num_hidden_layers=1)
    model.config.use_cache = False  # transformers 4.46 trips over it in Gemma 2's constructor
    fused, options = fused_copy(model), {"backend": "aot_eager", "fullgraph": what == "fullgraph"}
    if what == "layers":
        fused.model.layers[0].compile(**options)
    elif what != "loss":
        fused = torch.compile(fused, **options)
    if what == "fullgraph":
        with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="without fullgraph"):
            loss_of(fused)
        return
    expected = outcome(model, loss_of)
    for _ in range(2):
        with zero_nll_backward():  # which real logits would meet
            found = outcome(fused, torch.compile(loss_of, **options) if what == "loss" else loss_of)
        assert_close(found[0], expected[0], 2e-5)
        assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 2}, {"use_cache": False}]
)
def test_generate(options):
    model, results = causal_lm().eval(), []
    options = {**options, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    for each in (model, fused_copy(model)):
        torch.manual_seed(0)
        results.append(each.generate(TOKENS, max_new_tokens=4, **options))
    assert torch.equal(*(each.sequences for each in results))
    for mine, stock in zip(results[1].logits, results[0].logits, strict=True):
        assert type(mine) is torch.Tensor
        assert_close(mine, stock, 1e-6)


def test_it_is_saved_as_if_it_were_not_fused(tmp_path):
    model = causal_lm()
    fused = fused_copy(model)
    assert str(fused) == str(model)
    assert list(fused.state_dict()) == list(model.state_dict())
    fused.save_pretrained(tmp_path)
    torch.save(fused, stream := io.BytesIO())
    for content in (stream.getvalue(), *(path.read_bytes() for path in tmp_path.iterdir())):
        assert b"suregrad" not in content
    pickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for loaded in (pickled, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(own_loss(loaded), own_loss(model))
    assert is_fused(fused)


def test_a_deep_copy_is_fused_and_has_its_own_head():
    fused = fused_copy(model := causal_lm())
    copied = copy.deepcopy(fused)
    fused.lm_head.weight.data.zero_()
    assert is_fused(copied)
    check_fused(model, own_loss, copied)


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_vocabulary(tied):
    model = causal_lm(tie_word_embeddings=tied)
    fused = fused_copy(model)
    for each in (model, fused):
        torch.manual_seed(0)
        each.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    assert is_fused(fused)
    check_fused(model, own_loss, fused)


def test_fusing_twice_and_unfusing():
    model = causal_lm()
    before = dict(vars(model.lm_head))
    assert suregrad.fuse(suregrad.fuse(model), strict=True) is model
    with pytest.raises(RuntimeError, match="strict"):
        model(TOKENS).logits.cumsum(1)
    assert suregrad.unfuse(suregrad.unfuse(model)) is model
    assert type(model.lm_head) is nn.Linear
    assert vars(model.lm_head) == before


def offloaded():
    layer = nn.Linear(8, 23)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (nn.Tanh(), "not a torch.nn.Linear"),
        (offloaded(), "replaced"),
    ],
)
def test_a_head_that_cannot_be_fused_is_left_alone(head, reason):
    model = Plain()
    model.output, before = head, (type(head), dict(vars(head)))
    with pytest.raises(TypeError, match=reason):
        suregrad.fuse(model, head=head)
    assert (type(head), vars(head)) == before


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({}, ValueError, "head=model.output"),
        ({"head": "outptu"}, ValueError, "no module of that name"),
        ({"head": nn.Linear(2, 2)}, ValueError, "not one of the model's"),
        ({"head": "output", "softcap": 3}, TypeError, "no option 'softcap'"),
        ({"head": "output", "backend": "fast"}, ValueError, "backend is 'fast'"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        suregrad.fuse(Plain(), **options)


@pytest.mark.sweep
def test_the_doctor_checks_a_fused_model():
    model = fused_copy(with_lora(causal_lm(), target_modules=["q_proj", "lm_head"]))
    for each in (fused_copy(causal_lm()), model):
        report = suregrad.preflight(each, lambda m=each: own_loss(m), adamw(each))
        assert (report.findings, report.unchecked) == ([], [])


# ---- Trainers ------------------------------------------------------------------------------------

SETTINGS = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.5, "optim": "sgd"}
SETTINGS.update(use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)


@pytest.fixture(autouse=True)
def fresh_precision(monkeypatch):
    """transformers 4 leaves bf16=True in the environment, where every later Trainer finds it."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


def check_training(make_trainer, tolerance):
    model, results = causal_lm(use_cache=False), []
    for each in (copy.deepcopy(model), fused_copy(model)):
        trainer = make_trainer(each)
        with kernel_calls() as calls:
            trainer.train()
        assert bool(calls) == bool(results)  # only the second is fused
        moves = [a - b for a, b in zip(each.parameters(), model.parameters(), strict=True)]
        results.append(([x.detach() for x in moves], trainer.evaluate()))
    assert_same_gradients(results[1][0], results[0][0], tolerance)
    for name in results[0][1].keys() & {"eval_loss", "eval_mean", "eval_entropy"}:
        assert results[1][1][name] == pytest.approx(results[0][1][name], rel=tolerance)


def rows():
    return tokens_for(Plain(), (12, 10)).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2},
        {"bf16": True, "gradient_checkpointing": True},
        {"label_smoothing_factor": 0.1},
        {"per_device_eval_batch_size": 12, "optim": "adamw_torch_fused", "adam_epsilon": 1.0},
    ],
    ids=str,
)
def test_the_trainer(options, tmp_path):
    if "fused" in options.get("optim", "") and transformers.__version__.startswith("4."):
        options = {**options, "optim": "adamw_torch"}
    data = [
        {"input_ids": x, "labels": [-100] * (1 + n % 5) + x[1 + n % 5 :]}
        for n, x in enumerate(rows())
    ]
    arguments = transformers.TrainingArguments(str(tmp_path), **{**SETTINGS, **options})
    check_training(
        lambda model: transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=lambda found: {"mean": float(abs(found.predictions).mean())},
        ),
        tolerance=0.05 if "bf16" in options else 1e-4,
    )


def test_weights_at_odd_addresses_are_fused_and_diagnosed():
    stock = causal_lm()
    model = suregrad.fuse(misaligned(copy.deepcopy(stock)))
    assert is_fused(model)
    assert torch.equal(own_loss(model), own_loss(suregrad.fuse(stock)))
    assert suregrad.diagnose(model, lambda: own_loss(model), adamw(model)).findings == []


def test_deferred_logits_are_not_taken_for_another_device():
    model = suregrad.fuse(causal_lm())
    report = suregrad.diagnose(model, lambda: own_loss(model) * torch.inf, adamw(model))
    assert report.errors[0].kind == "non_finite"
    assert "the CPU" not in report.errors[0].cures
