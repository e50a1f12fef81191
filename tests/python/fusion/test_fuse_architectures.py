"""Every causal language model in transformers, fused beside stock."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import architectures
import suregrad
from fusing import assert_same_gradients, check_fused, layer_calls, outcome
from setups import SIZES, VOCAB, causal_lm, tokens_for
from support import assert_close

KEEP = "num_logits_to_keep" if transformers.__version__.startswith("4.46") else "logits_to_keep"


# Every architecture that is not named here must be built, and fused.
PINNED = json.loads(Path(__file__).with_name("architectures.json").read_text(encoding="utf-8"))


def _check_layers(model, loss_of):
    """Norms start at 1 and biases at 0, which would hide a mistake in either."""
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    expected, expected_gradients = outcome(model, loss_of)
    with layer_calls() as calls:
        loss, gradients = outcome(suregrad.fuse(model, layers=True), loss_of)
    assert_close(loss, expected, 2e-5, "the loss with fused layers")
    assert_same_gradients(gradients, expected_gradients, 1e-4)
    assert calls["multiply"]
    assert suregrad.fusion_report(model).layers


def _fate_of(kind):
    tokens = torch.randint(5, 100, (2, 8))
    labels = tokens.masked_fill(torch.arange(8) < 3, -100)

    def loss_of(model):
        return model(input_ids=tokens, labels=labels).loss

    if (model := architectures.build(kind)) is None:
        return "no tiny model"
    expected, expected_gradients = outcome(model, loss_of)
    try:
        suregrad.fuse(model)
    except (TypeError, ValueError):
        return "refused"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", suregrad.LogitsMaterializedWarning)
        loss, gradients = outcome(model, loss_of)
    assert_close(loss, expected, 2e-5, f"the loss of {kind}")
    assert_same_gradients(gradients, expected_gradients, 1e-4)
    _check_layers(model, loss_of)
    if any(each.category is suregrad.LogitsMaterializedWarning for each in caught):
        return "builds its logits"
    return (
        "goes round its head" if type(model(input_ids=tokens).logits) is torch.Tensor else "fused"
    )


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", architectures.KINDS)
def test_each_is_fused_and_right_unless_it_is_pinned(kind, caplog):
    # pytest raises on a malformed log record, which transformers 4.46 makes for Gemma 2.
    caplog.set_level("ERROR", "transformers")
    pinned = PINNED[transformers.__version__.partition(".")[0]]
    expected = next((fate for fate, kinds in pinned.items() if kind in kinds), "fused")
    assert _fate_of(kind) == expected


@pytest.mark.parametrize(
    "options",
    [
        lambda x: {"labels": x, "num_items_in_batch": torch.tensor(50)},
        lambda x: {"labels": x, "shift_labels": x.flip(1)},
        lambda x: {"labels": x[:, -4:], KEEP: 4},
    ],
)
def test_the_arguments_of_the_loss(options):
    model = causal_lm("gemma2", head_dim=8, final_logit_softcapping=0.5)
    tokens = tokens_for(model)
    check_fused(model, lambda m: m(tokens, **options(tokens)).loss)


def test_a_router_loss():
    model = causal_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    tokens = tokens_for(model)
    check_fused(model, lambda m: m(tokens, labels=tokens).loss, exact=torch.float32)


@pytest.mark.skipif("gemma3" not in architectures.KINDS, reason="this transformers has no Gemma 3")
def test_gemma3_with_an_image_and_padding():
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config={**SIZES, "head_dim": 8},
        vision_config={**vision, "num_hidden_layers": 1, "num_attention_heads": 2},
        mm_tokens_per_image=4,
        image_token_index=VOCAB - 1,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    tokens, mask = torch.randint(3, VOCAB - 1, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    tokens[:, 1:5], mask[0, 9:] = VOCAB - 1, 0
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    batch.update(
        pixel_values=torch.randn(2, 3, 16, 16), token_type_ids=(tokens == VOCAB - 1).long()
    )
    check_fused(model, lambda m: m(**batch).loss, exact=torch.float32)
