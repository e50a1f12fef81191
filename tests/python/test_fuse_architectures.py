"""Every causal language model in transformers, fused beside stock."""

import warnings

import pytest
import torch
import transformers

import architectures
import suregrad
from fusing import assert_same_gradients, check_fused, outcome
from setups import SIZES, VOCAB, causal_lm, tokens_for
from support import assert_close

KEEP = "num_logits_to_keep" if transformers.__version__.startswith("4.46") else "logits_to_keep"


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_none_is_wrong_and_nearly_all_are_fused():
    tokens = torch.randint(5, 100, (2, 8))
    labels = tokens.masked_fill(torch.arange(8) < 3, -100)
    built, unfused = [], {}

    def loss_of(model):
        return model(input_ids=tokens, labels=labels).loss

    for kind in architectures.KINDS:
        if (model := architectures.build(kind)) is None:
            continue
        built.append(kind)
        expected, expected_gradients = outcome(model, loss_of)
        try:
            suregrad.fuse(model)
        except (TypeError, ValueError) as error:
            unfused[kind] = str(error)
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", suregrad.LogitsMaterializedWarning)
            loss, gradients = outcome(model, loss_of)
        if any(each.category is suregrad.LogitsMaterializedWarning for each in caught):
            unfused[kind] = "it builds its logits"
        elif type(model(input_ids=tokens).logits) is torch.Tensor:
            unfused[kind] = "its logits do not come from its head"
        assert_close(loss, expected, 2e-5, f"the loss of {kind}")
        assert_same_gradients(gradients, expected_gradients, 1e-4)
    print(f"{len(built)} of {len(architectures.KINDS)} built; not fused: {unfused}")
    assert len(built) >= 0.75 * len(architectures.KINDS)
    assert len(unfused) <= 0.05 * len(built), unfused
    wanted = {"llama4_text", "deepseek_v3", "gemma2", "gemma3", "granite", "cohere"}
    assert wanted & set(architectures.KINDS) <= set(built) - set(unfused)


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
