"""`fuse(model, layers=True)` changes nothing but the speed, and says what it left alone."""

import copy
import functools
import io
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import suregrad
from fused_bodies import TOKENS, check, fused_body, own_loss, stirred
from fusing import fused_copy, layer_calls, outcome
from setups import adamw, causal_lm, with_lora
from support import assert_close

PADDED = torch.arange(20) >= torch.tensor([[0], [6]])
EVERY_KERNEL = {"multiply", "activate", "activation_gradients", "norm", "norm_gradients", "rotate"}
EVERY_KERNEL |= {"attention", "attention_gradients"}
# In 4.46 it also gives its rotary function the positions, which the kernel does not take.
PHI3_ATTENTION = (
    "attention" if transformers.__version__.startswith("4.46") else "rotary embedding and attention"
)


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        ("llama", {"RMSNorm", "gated MLP with silu", "rotary embedding and attention"}),
        ("gemma", {"RMSNorm", "gated MLP with gelu_tanh", "rotary embedding and attention"}),
        ("phi3", {"RMSNorm", "gated MLP with silu", PHI3_ATTENTION}),
        ("gpt2", {"LayerNorm", "plain MLP with gelu_tanh", "attention"}),
    ],
)
def test_architectures(kind, kernels):
    model = stirred(causal_lm(kind, pad_token_id=0, attn_pdrop=0.0, head_dim=8))
    fused = fused_copy(model, layers=True)
    check(
        model,
        lambda m: (
            m(
                TOKENS, attention_mask=PADDED, labels=TOKENS.where(PADDED.roll(1, 1) & PADDED, -100)
            ).loss
        ),
        fused,
    )
    report = suregrad.fusion_report(fused)
    assert set(report.layers.values()) == {"linear", *kernels}
    assert all("Embedding" in reason for reason in report.skipped.values())
    assert "layers.*." in str(report) or "h.*." in str(report)


def test_against_float64():
    assert set(check(stirred(causal_lm()), exact=torch.float64)) == EVERY_KERNEL


@pytest.mark.parametrize("first", ["fuse", "peft"])
@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": "all-linear"}, {"target_modules": "all-linear", "lora_dropout": 0.3}],
    ids=str,
)
def test_lora(first, options):
    base = causal_lm()
    stock = stirred(with_lora(copy.deepcopy(base), **options))
    if first == "fuse":
        fused = stirred(with_lora(fused_copy(base, layers=True), **options))
    else:
        fused = fused_copy(stock, layers=True)
    calls = check(stock, fused=fused)
    assert ("activate" in calls) == ("lora_dropout" not in options)
    layers = suregrad.fusion_report(fused).layers
    assert layers["base_model.model.model.layers.0.self_attn.q_proj"] == "linear with LoRA"
    for change in (lambda m: m.eval(), scaled, lambda m: m.merge_adapter(), disabled):
        for each in (stock, fused):
            change(each)
        assert_close(own_loss(fused), own_loss(stock), 2e-6)


def scaled(model):
    for each in model.modules():
        if hasattr(each, "scale_layer"):
            each.scale_layer(3.0)


def disabled(model):
    model.base_model.disable_adapter_layers()


def test_dora_and_two_adapters_have_their_parts_fused():
    dora = stirred(with_lora(causal_lm(), use_dora=True))
    both = with_lora(causal_lm())
    both.add_adapter("other", both.peft_config["default"])
    both.base_model.set_adapter(["default", "other"])
    for model in (dora, stirred(both)):
        check(model, fused=(fused := fused_copy(model, layers=True)))
        name, report = (
            "base_model.model.model.layers.0.self_attn.q_proj",
            suregrad.fusion_report(fused),
        )
        assert name in report.skipped
        assert report.layers[f"{name}.base_layer"] == "linear"


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast, lora):
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16, autocast and model is not exact):
            return own_loss(model)

    def dtypes(model):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return [x.dtype for x in model(TOKENS, output_hidden_states=True).hidden_states]

    model = causal_lm().to(torch.float32 if autocast else torch.bfloat16)
    model = stirred(with_lora(model, target_modules="all-linear") if lora else model)
    fused, exact = fused_copy(model, layers=True), copy.deepcopy(model).float()
    with layer_calls() as calls:
        found = outcome(fused, loss_of)[1]
    assert set(calls) == EVERY_KERNEL
    trained = [n for n, x in enumerate(found) if x is not None]
    mine, stock, right = (
        torch.cat([gradients[n].float().flatten() for n in trained])
        for gradients in (found, outcome(model, loss_of)[1], outcome(exact, loss_of)[1])
    )
    assert (mine - right).norm() <= 1.5 * (stock - right).norm()  # both are mostly chance
    assert dtypes(fused) == dtypes(model)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = stirred(causal_lm(use_cache=False))
    fused = fused_copy(model, layers=True)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert check(model, fused=fused)["activate"] == 4


def test_hooks_still_run():
    model = stirred(causal_lm())
    fused = fused_copy(model, layers=True)
    for each in (model, fused):
        first, second = each.model.layers
        first.mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 2)
        first.mlp.act_fn.register_full_backward_hook(
            lambda module, inputs, outputs: (inputs[0] * 3,)
        )
        second.mlp.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    assert check(model, fused=fused)["activate"] == 1
    assert "hooks" in suregrad.fusion_report(fused).skipped["model.layers.0.mlp"]


def test_settings_that_change_after_fusing_are_followed():
    model = stirred(causal_lm())
    fused = fused_copy(model, layers=True)
    check(model, fused=fused)
    for each in (model, fused):
        first, second = each.model.layers
        first.mlp.act_fn, second.mlp.act_fn = nn.GELU(), nn.Softplus()
        first.input_layernorm.variance_epsilon = 0.01
    assert check(model, fused=fused)["activate"] == 1


def test_backward_reads_the_weights_that_forward_saw():
    def loss_of(model):
        loss = own_loss(model)
        for layer in (model.model.layers[1].mlp.up_proj, model.model.layers[1].self_attn.v_proj):
            layer.weight.data = torch.zeros_like(layer.weight)
        return loss

    check(stirred(causal_lm()), loss_of)


def test_it_is_saved_copied_and_unfused_as_any_model(tmp_path):
    model = stirred(causal_lm())
    fused = fused_copy(model, layers=True)
    assert (str(fused), list(fused.state_dict())) == (str(model), list(model.state_dict()))
    fused.save_pretrained(tmp_path)
    torch.save(fused, stream := io.BytesIO())
    assert b"suregrad" not in stream.getvalue()
    pickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for loaded in (pickled, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(own_loss(loaded), own_loss(model))
    copied = copy.deepcopy(fused)
    for undo in (suregrad.unfuse, suregrad.fuse):
        body = undo(copy.deepcopy(fused)).model
        for mine, stock in zip(body.modules(), model.model.modules(), strict=True):
            assert (type(mine), vars(mine).keys()) == (type(stock), vars(stock).keys())
    nn.init.zeros_(fused.model.norm.weight)
    assert set(check(model, fused=copied)) == EVERY_KERNEL
    with layer_calls() as calls:
        own_loss(model)
    assert not calls


def test_fusing_draws_no_random_numbers_and_generating_is_as_before():
    model = stirred(causal_lm("gpt2")).eval()
    state = torch.get_rng_state()
    fused = fused_copy(model.train(), layers=True).eval()
    assert torch.equal(torch.get_rng_state(), state)
    with torch.inference_mode():
        texts = [
            m.generate(TOKENS, max_new_tokens=3, pad_token_id=0) for m in (model.eval(), fused)
        ]
    assert torch.equal(*texts)


def test_compiled_layers_and_transforms_are_left_to_torch():
    torch.compiler.reset()
    model = stirred(causal_lm(num_hidden_layers=1, use_cache=False))
    fused = fused_copy(model, layers=True)
    x = torch.randn(2, 20, model.config.hidden_size)
    found, expected = (torch.func.jvp(m.model.layers[0].mlp, (x,), (x,))[1] for m in (fused, model))
    assert torch.equal(found, expected)
    fused.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert set(check(model, fused=fused)) == {"norm", "norm_gradients"}


def test_another_device_is_left_to_its_library():
    report = suregrad.fusion_report(suregrad.fuse(causal_lm().to("meta"), layers=True))
    assert not report.layers
    assert "vendor's library" in report.skipped["model.layers.0.mlp"]


def test_a_model_without_a_head():
    model = stirred(causal_lm().model)
    assert "rotate" in check(model, lambda m: m(TOKENS).last_hidden_state[..., 0].sum())


def test_the_doctor_checks_it():
    model = fused_copy(stirred(with_lora(causal_lm())), layers=True)
    with layer_calls() as calls:
        report = suregrad.preflight(model, lambda: own_loss(model), adamw(model))
    assert (report.findings, report.unchecked) == ([], [])
    assert {"multiply", "attention_gradients", "norm_gradients", "rotate"} <= set(calls)


@pytest.mark.parametrize("when", ["before", "after", "undone"])
@pytest.mark.parametrize(
    "path", ["mlp", "mlp.act_fn", "mlp.up_proj", "input_layernorm", "self_attn", "F.linear"]
)
def test_patched_code_is_followed(path, when, monkeypatch):
    model = stirred(causal_lm())
    block = model.model.layers[0]
    place = (F, "linear") if path == "F.linear" else (type(block.get_submodule(path)), "forward")
    original = getattr(*place)

    @functools.wraps(original, updated=())
    def halved(*args, **kwargs):
        result = original(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    if when != "after":
        monkeypatch.setattr(*place, halved)
    fused = fused_copy(model, strict=False, layers=True)
    own_loss(fused)
    monkeypatch.setattr(*place, original if when == "undone" else halved)
    assert check(model, fused=fused)["attention"] == 2


@pytest.mark.parametrize("method", ["forward", "__call__"])
@pytest.mark.parametrize("path", ["mlp.up_proj", "input_layernorm"])
def test_a_subclass_that_is_given_after_fusing_is_followed(path, method):
    def rolled(module, x):
        return getattr(super(type(module), module), method)(x.roll(1, -1))

    model = stirred(causal_lm())
    fused = fused_copy(model, layers=True)
    for each in (model, fused):
        layer = each.model.layers[0].get_submodule(path)
        layer.__class__ = type("Rolled", (type(layer),), {method: rolled})
    assert check(model, fused=fused)["norm"] == 5


def test_fusing_again_sees_a_patch_inside_a_rotary_function(monkeypatch):
    model = stirred(causal_lm())
    assert check(model, fused=(fused := fused_copy(model, layers=True)))["rotate"]
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", torch.neg)
    assert not check(model, fused=suregrad.fuse(fused, layers=True))["rotate"]


def test_a_rotary_function_that_scales_long_sequences_is_left_to_torch(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    rotate = llama.apply_rotary_pos_emb

    def scaled_rotation(q, k, cos, sin):
        return rotate(q * max(1, math.log(q.shape[2], 16)), k, cos, sin)

    monkeypatch.setattr(llama, "apply_rotary_pos_emb", scaled_rotation)
    assert set(check(stirred(causal_lm()))) == EVERY_KERNEL - {"rotate"}


@pytest.mark.filterwarnings("ignore::suregrad.LogitsMaterializedWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.vmap(f)(x.expand(2)),
        lambda f, x: torch.autograd.graph.disable_saved_tensors_hooks("")(f)(x),
    ],
    ids=["grad", "vmap", "no hooks"],
)
def test_a_transform_of_something_other_than_the_model(transform):
    model = stirred(causal_lm())
    fused, x = fused_copy(model, layers=True), torch.randn(2, 20, model.config.hidden_size)
    own_loss(fused)
    found, expected = (
        transform(lambda y, m=m: (y * m(inputs_embeds=x).logits).square().sum(), torch.tensor(2.0))
        for m in (fused, model)
    )
    assert torch.equal(found, expected)


def test_a_parametrization_can_be_removed():
    model = stirred(causal_lm())
    fused = copy.deepcopy(model)
    nn.utils.parametrizations.weight_norm(layer := fused.model.layers[0].mlp.up_proj)
    assert_close(own_loss(suregrad.fuse(fused, layers=True)), own_loss(model), 2e-6)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert check(model, fused=fused)["activate"] == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_evaluates_padded_batches():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
    fused, x = fused_body(encoder.eval()), torch.randn(2, 20, 8)
    with torch.no_grad():
        found, expected = (m(x, src_key_padding_mask=~PADDED.flip(1)) for m in (fused, encoder))
    assert_close(found, expected, 2e-6)
