"""A wrong result is blamed on the operation that gave it."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import faults
import suregrad
from setups import (
    Apply,
    Setup,
    adamw,
    answer_batch,
    causal_lm,
    classifier,
    cpu_kernel,
    mlp,
    only_error,
    weighted_answer_loss,
    with_lora,
    zero_nll_backward,
)


class Replacing(TorchDispatchMode):
    """A faulty kernel that is built on the healthy one."""

    def __init__(self, name, kernel):
        super().__init__()
        self.name, self.kernel = name, kernel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kernel = (lambda *a, **k: self.kernel(op, *a, **k)) if self.name in str(op) else op
        return kernel(*args, **(kwargs or {}))


def lora_on_answers():
    model = with_lora(causal_lm())
    tokens, labels, weights = answer_batch(model)
    return Setup(
        model, lambda: weighted_answer_loss(model(tokens).logits, labels, weights), adamw(model)
    )


def test_a_cpu_kernel_that_gives_zero_gradients():
    setup = lora_on_answers()
    with zero_nll_backward():
        finding = only_error(setup, "wrong_result")
    assert (finding.op, finding.phase) == ("aten.nll_loss_backward.default", "backward")
    assert finding.parameters == [n for n, x in setup.model.named_parameters() if x.requires_grad]
    assert "F.cross_entropy(flat" in finding.source[-1]
    assert "float32 [60, 97], strides [97, 1], on cpu" in finding.inputs


def test_a_product_of_the_wrong_dtype_is_blamed_and_not_the_later_nan():
    def bool_product(op, a, b):
        return op(a, b).bool() if getattr(b, "dtype", None) == torch.bool else op(a, b)

    def masked(x):
        return x + (torch.ones_like(x) * (x > 0)).float().sub(1).div(0.0).mul(0)

    with Replacing("aten.mul.Tensor", bool_product):
        finding = only_error(classifier(mlp(Apply(masked))), "wrong_result")
    assert (finding.op, finding.module) == ("aten.mul.Tensor", "1")
    assert "torch.bool" in finding.message


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_kernel_that_skips_a_transposed_parameter(foreach):
    def skipping(op, x, *rest, **options):
        if not foreach:
            return op(x, *rest, **options) if x.is_contiguous() else x
        return op([each if each.is_contiguous() else each.clone() for each in x], *rest, **options)

    model = mlp()
    model[2].weight = nn.Parameter(torch.randn(16, 5).T)
    with Replacing("addcdiv_", skipping):
        finding = only_error(
            classifier(model, optimizer=adamw(model, foreach=foreach)), "wrong_result"
        )
    assert "addcdiv_" in finding.op
    assert (finding.phase, finding.parameters, finding.module) == ("optimizer", ["2.weight"], "2")


@pytest.mark.parametrize(("length", "faulty"), [(16, False), (19, True)])
def test_a_softmax_that_is_wrong_for_some_lengths(length, faulty):
    def without_tail(x, dim, half_to_float):
        terms = x.exp()
        return terms / terms.narrow(dim, 0, x.shape[dim] // 8 * 8).sum(dim, keepdim=True)

    setup = classifier(nn.Sequential(nn.Linear(8, length), nn.Softmax(-1), nn.Linear(length, 5)))
    with cpu_kernel("_softmax", without_tail):
        report = suregrad.diagnose(*setup)
    blamed = [(each.kind, each.op, each.module) for each in report.errors]
    assert blamed == [("wrong_result", "aten._softmax.default", "1")] * faulty


@pytest.mark.parametrize("place", [(-1, slice(None)), (slice(None), -1), (777, slice(None))])
def test_a_huge_product_is_sampled_in_every_row_and_at_its_tails(place):
    def faulty(op, *given):
        result = op(*given)
        if result.shape == (1500, 9000):
            result[place] *= 1.5
        return result

    model, x = nn.Linear(256, 9000, bias=False), torch.randn(1500, 256)
    with Replacing("aten.mm.", faulty):
        finding = only_error(Setup(model, lambda: model(x)[0].sum(), None), "wrong_result")
    assert finding.op == "aten.mm.default"


@pytest.mark.sweep
def test_a_sample_of_the_fault_sweep():
    outcomes = list(faults.sweep(torch.float32, every=7))
    assert len(outcomes) > 15
    assert [each for each in outcomes if not each.doctor] == []


def test_a_loss_of_precision_is_not_called_a_factor():
    with Replacing("aten.mm.", lambda op, *args: op(*args).bfloat16().float()):
        finding = only_error(classifier(mlp()), "wrong_result")
    assert "times the right result" not in finding.message


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.PReLU])
def test_gradients_that_choose_between_a_number_and_a_tensor_are_checked(activation):
    report = suregrad.diagnose(*classifier(mlp(activation())))
    assert (report.findings, report.unchecked) == ([], [])


def test_what_has_no_reference_is_listed():
    report = suregrad.diagnose(
        *classifier(mlp(Apply(lambda x: x + torch.special.airy_ai(x.detach()))))[:2]
    )
    assert report.ok
    assert any("aten.special_airy_ai" in text for text in report.unchecked)
    assert any("no optimizer" in text for text in report.unchecked)


@pytest.mark.sweep
def test_the_saved_script_shows_the_fault_with_torch_alone(tmp_path):
    with zero_nll_backward():
        finding = only_error(lora_on_answers(), "wrong_result", save_to=tmp_path)
    source = (tmp_path / "reproduce.py").read_text()
    assert "suregrad" not in source
    names = {"__file__": finding.reproducer}
    with zero_nll_backward(), pytest.raises(SystemExit, match="1"):
        exec(source, names)
    assert subprocess.run([sys.executable, finding.reproducer]).returncode == 0


@pytest.mark.parametrize(
    ("dtype", "fault"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-3), (torch.float32, 2e-4)]
)
def test_attention_may_take_rough_exponentials_only_in_16_bits(dtype, fault):
    """Torch takes them from whole vectors of keys, so there are enough for any CPU."""
    model = nn.Embedding(64, 8, dtype=dtype)
    nn.init.normal_(model.weight, std=0.05)

    def step():
        x = model(torch.arange(64).view(1, 1, 64))
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).float().sum()

    def shifted(op, *args, **kwargs):
        output, logsumexp = op(*args, **kwargs)
        return output, logsumexp + fault

    setup = Setup(model, step, None)
    assert suregrad.diagnose(*setup).ok
    op = "aten._scaled_dot_product_flash_attention_for_cpu.default"
    with Replacing(op, shifted):
        assert only_error(setup, "wrong_result").op == op
