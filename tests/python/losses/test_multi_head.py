"""Heads with extra dimensions, and torch's own samples for its cross-entropies."""

import pytest
import torch
from torch.nn import functional as F

import suregrad
from support import DTYPES, check, random_problem


def as_torch_has_it(input, linear_weight, target, linear_bias=None, logit_scale=None, **options):
    logits = F.linear(input, linear_weight.flatten(0, -2))
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    logits = logits if linear_bias is None else logits + linear_bias
    logits = logits if logit_scale is None else logits * logit_scale.unsqueeze(1)
    if options.get("weight") is not None:
        options["weight"] = options["weight"].double()
    options = {name: x for name, x in options.items() if x is not None}
    return F.cross_entropy(logits, target, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_means_what_it_does_in_torch(main_runner, dtype, soft, reduction):
    input, weight, _ = random_problem(40, 16, 300 * 6, dtype)
    target = torch.randint(300, (40, 2, 3)).masked_fill(torch.rand(40, 2, 3) < 0.1, -100)
    check(
        main_runner,
        suregrad.linear_cross_entropy,
        as_torch_has_it,
        input=input,
        linear_weight=weight.view(300, 2, 3, 16),
        target=torch.rand(40, 300, 2, 3).softmax(1).requires_grad_() if soft else target,
        linear_bias=torch.randn(300, 2, 3).to(dtype).requires_grad_(),
        weight=torch.rand(300) + 0.5,
        logit_scale=torch.rand(40, 1, 3) + 0.5,
        label_smoothing=0.1,
        reduction=reduction,
        upstream=100 * torch.rand((40, 2, 3) if reduction == "none" else ()) + 100,
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([[0, 1], [2, 5]])}, IndexError, r"target\[1, 1\] is 5"),
        ({"target": torch.tensor([0, 1])}, ValueError, r"calls for \(2, 2\)"),
        ({"linear_bias": torch.ones(5)}, ValueError, r"linear_bias .* \(5, 2\)"),
        ({"input": torch.ones(2, 4)}, ValueError, "input has shape"),
        ({"shift": 1}, ValueError, "shift is 1"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = {"input": torch.ones(2, 3), "linear_weight": torch.ones(5, 2, 3)}
    given["target"] = torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(error, match=message):
        suregrad.linear_cross_entropy(**given | change)


def _on_logits(input, target, weight=None, **options):
    return F.cross_entropy(input, target, None if weight is None else weight.double(), **options)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_torch_s_own_samples(main_runner, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    if dtype == torch.float64 and main_runner.backend in ("native", "gpu"):
        pytest.skip("it has no float64")
    exact = {"cross_entropy": _on_logits, "linear_cross_entropy": as_torch_has_it}
    count = 0
    for info in op_db:
        if (name := info.name.removeprefix("nn.functional.")) not in exact:
            continue
        for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
            names = ["linear_weight", "target"][-len(sample.args) :]
            given = {"input": sample.input, **dict(zip(names, sample.args, strict=True))}
            options = {key: x for key, x in sample.kwargs.items() if key != "options"}
            check(main_runner, getattr(suregrad, name), exact[name], **given, **options)
            count += 1
    assert count >= 21
