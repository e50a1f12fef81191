"""A fault is tried again under each cure that applies."""

import pytest
import torch
from torch import nn

import faults
from setups import (
    Apply,
    causal_lm,
    classifier,
    language,
    mlp,
    only_error,
)


def test_an_overflow_in_float16_is_blamed_on_the_product():
    model = mlp(Apply(lambda x: (x + 300) * (x + 300)), nn.LayerNorm(16)).half()
    finding = only_error(classifier(model), "non_finite")
    assert (finding.op, finding.module, finding.phase) == ("aten.mul.Tensor", "1", "forward")
    assert finding.cures == {"float32": "cures it"}
    assert model[0].weight.dtype == torch.float16


@pytest.mark.sweep
def test_math_attention_cures_a_faulty_fused_kernel_and_float32_does_not():
    setup = language(causal_lm().bfloat16())
    op = "aten._scaled_dot_product_flash_attention_for_cpu.default"
    with faults.Breaking(op, faults.FAULTS["NaN"]):
        finding = only_error(setup, "non_finite")
    assert (finding.op, finding.module) == (op, "model.layers.0.self_attn")
    assert finding.cures == {"float32": "does not cure it", "math attention": "cures it"}
    assert "math attention" in finding.fix
