"""Heads that are more than a plain weight are fused too."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import suregrad
from fusing import (
    TOKENS,
    LogitRows,
    Plain,
    V,
    assert_same_gradients,
    check_fused,
    flat_loss,
    fused_copy,
    kernel_calls,
    outcome,
)
from setups import SIZES, VOCAB, causal_lm, with_lora
from support import assert_close


def own_loss(model):
    tokens = torch.arange(2 * 40).view(2, 40) * 7 % 23
    return model(input_ids=tokens, labels=tokens).loss


def check_saves_memory(stock, fused, loss_of, vocab, tokens):
    """It has the stock model's results, and never has the logits of half the tokens at once."""
    expected, expected_gradients = outcome(stock, loss_of)
    with LogitRows(vocab) as rows:
        loss, gradients = outcome(fused, loss_of)
    assert_close(loss, expected, 2e-5)
    assert_same_gradients(gradients, expected_gradients)
    assert tokens not in rows.made
    report = suregrad.fusion_report(fused)
    assert report.calls > 0
    assert (report.built, report.skipped) == ([], {})


PEFT = {
    "lora": {"target_modules": ["lm_head"], "lora_dropout": 0.3},
    "dora": {"target_modules": ["lm_head"], "use_dora": True},
    "dora with dropout": {"target_modules": ["lm_head"], "use_dora": True, "lora_dropout": 0.3},
}
if hasattr(peft, "TrainableTokensConfig"):
    PEFT["trainable tokens"] = {"trainable_token_indices": [3, 7]}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("first", ["fuse", "peft"])
@pytest.mark.parametrize("name", PEFT)
def test_peft(name, first):
    def adapted(model):
        torch.manual_seed(2)
        model = with_lora(model, **PEFT[name])
        for parameter in (x for x in model.parameters() if x.requires_grad):
            nn.init.normal_(parameter, std=0.2)
        return model

    base, options = causal_lm(tie_word_embeddings=True), {"memory_budget": 80 * VOCAB * 4}
    stock = adapted(copy.deepcopy(base))
    if name == "trainable tokens":
        options = {}  # they run on the kernels
    fused = (
        adapted(fused_copy(base, **options)) if first == "fuse" else fused_copy(stock, **options)
    )
    check_saves_memory(stock, fused, own_loss, VOCAB, 80)


class Normalised(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight), self.bias) * 3


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bias = nn.Parameter(torch.randn(V, 8)), nn.Parameter(torch.randn(V))

    def forward(self, x):
        return x @ self.table.T + self.bias


class Stateful(nn.Linear):
    """It counts its tokens, keeps running statistics and draws random numbers."""

    def __init__(self):
        super().__init__(8, V)
        self.norm, self.seen = nn.BatchNorm1d(7), 0

    def forward(self, x):
        self.seen += x.shape[:-1].numel()
        return super().forward(F.dropout(self.norm(x), 0.3))


def weight_normed():
    return nn.utils.parametrizations.weight_norm(nn.Linear(8, V))


def with_a_transform():
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.LayerNorm(12), nn.Linear(12, V))


@pytest.mark.parametrize(
    "make",
    [lambda: Normalised(8, V), Transposed, lambda: Conv1D(V, 8), weight_normed, with_a_transform],
)
def test_a_forward_of_its_own_runs_on_the_kernels(make):
    model = Plain()
    model.output = make()
    fused = fused_copy(model)
    with kernel_calls() as calls:
        check_fused(model, lambda m: flat_loss(m(TOKENS)), fused)
    assert calls
    assert type(suregrad.unfuse(fused)(TOKENS)) is torch.Tensor


@pytest.mark.parametrize("read", [flat_loss, lambda z: z.sigmoid().mean(-1).square().sum()])
def test_a_head_with_state_and_randomness_sees_each_token_once(read):
    model = Plain()
    model.output = Stateful()
    fused = fused_copy(model, **({} if read is flat_loss else {"memory_budget": 2000}))
    check_saves_memory(model, fused, lambda m: read(m(TOKENS)), V, TOKENS.numel())
    assert fused.output.seen == TOKENS.numel()
    torch.testing.assert_close(fused.state_dict(), model.state_dict())


class Quantised(nn.Module):
    """In the manner of GPTQ: integers and scales, which only its own Function can multiply by."""

    in_features, out_features = 8, V

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x @ layer.qweight.to(x.dtype) * layer.scales

        @staticmethod
        def backward(ctx, upstream):
            return (upstream * ctx.layer.scales) @ ctx.layer.qweight.T.to(upstream.dtype), None

    def __init__(self, by_batch=False):
        super().__init__()
        self.register_buffer("qweight", torch.randint(-8, 8, (8, V), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(V))
        self.by_batch = by_batch

    def forward(self, x):
        if self.by_batch:  # all tokens are rounded to one grid
            step = x.detach().abs().max() / 7
            x = x + ((x / step).round() * step - x).detach()
        return self.Product.apply(x, self)


def test_a_quantised_head():
    model = Plain()
    model.output = Quantised()
    fused = fused_copy(model, memory_budget=2000)
    check_saves_memory(model, fused, lambda m: flat_loss(m(TOKENS)), V, TOKENS.numel())


def test_an_8_bit_head_is_never_dequantised_whole():
    class Int8(Quantised):
        in_features, out_features = 64, 10_000

        def forward(self, x):
            return x @ (self.qweight.float() * self.scales)

    head, hidden = Int8(), torch.randn(6, 64, requires_grad=True)
    head.qweight, head.scales = torch.randint(-8, 8, (64, 10_000)).char(), torch.rand(10_000) / 9
    found = []
    for each in (head, suregrad.fuse(copy.deepcopy(head), head="", strict=True)):
        logits = each(hidden)
        with LogitRows(10_000, hidden=0) as rows:
            found += torch.autograd.grad(F.cross_entropy(logits, torch.arange(6)), hidden)
    assert max(rows.made) == 6
    assert_close(found[1], found[0], 2e-5)


def test_a_quantised_head_that_mixes_tokens_is_not_cut_into_chunks():
    model = Plain()
    model.output = Quantised(by_batch=True)
    fused = fused_copy(model, memory_budget=2000)
    assert torch.equal(fused(TOKENS), model(TOKENS))
    assert "other tokens" in suregrad.fusion_report(fused).skipped["output"]


def test_a_head_that_accelerate_has_hooked():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = Plain()
    fused = copy.deepcopy(model)
    add_hook_to_module(fused.output, AlignDevicesHook("cpu", io_same_device=True))
    suregrad.fuse(fused, head="output", strict=True)
    check_saves_memory(model, fused, lambda m: flat_loss(m(TOKENS)), V, TOKENS.numel())
    assert type(suregrad.unfuse(fused)(TOKENS)) is torch.Tensor


@pytest.mark.parametrize(
    ("kind", "options"),
    [("deberta-v2", {"legacy": False}), ("deberta-v2", {}), ("esm", {}), ("bert", {})],
)
def test_masked_language_models(kind, options):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options, pad_token_id=1)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    for parameter in (x for x in model.parameters() if x.ndim == 1):
        nn.init.normal_(parameter, 1, 0.2)
    with kernel_calls() as calls:
        check_saves_memory(model, fused_copy(model), own_loss, VOCAB, 80)
    assert calls
