"""The checks that test_faulty_devices.py runs in a process of their own."""

import pytest
import torch
from torch.nn import functional as F

import imitated_device
import suregrad
from imitated_device import DEVICE
from support import DTYPES, Runner, check_loss, random_problem
from test_faulty_devices import check_the_weighted_answer_loss

RUNNER = Runner("auto", device=str(DEVICE))


def the_device_is_faulty():
    with pytest.raises(RuntimeError, match="no float64"):
        torch.ones(2, device=DEVICE).double()
    logits = torch.randn(4, 5).to(DEVICE).requires_grad_()
    F.cross_entropy(logits, torch.arange(4).to(DEVICE), reduction="none").sum().backward()
    assert not logits.grad.cpu().any()


def every_option_works():
    for dtype in DTYPES:
        input, weight, target = random_problem((3, 20), 8, 50, dtype)
        target[:, :5] = -100
        options = {"weight": torch.rand(50), "token_weight": torch.rand(3, 20), "divisor": 0.5}
        options.update(label_smoothing=0.1, shift=1, logit_scale=0.5, softcap=5.0, z_loss=0.01)
        bias = torch.randn(50).to(dtype).requires_grad_()
        check_loss(RUNNER, input, weight, target, linear_bias=bias, **options)


def forward_transfers_once_and_backward_never():
    input, weight, target = (x.detach().to(DEVICE) for x in random_problem(40, 8, 50))
    target[:9] = -100
    logits = (input @ weight.T).requires_grad_()
    input.requires_grad_()
    trained = weight.clone().requires_grad_()
    shares = torch.rand(40).to(DEVICE)
    for loss in (
        lambda: suregrad.linear_cross_entropy(input, trained, target, token_weight=shares),
        lambda: suregrad.linear_cross_entropy(input, weight, target, divisor=shares[0]),
        lambda: suregrad.linear_cross_entropy(
            input, trained, target, divisor=3, memory_budget=9000
        ),
        lambda: suregrad.cross_entropy(logits, target, reduction="none").sum(),
        lambda: suregrad.token_stats(input, trained, target).entropy.sum(),
    ):
        loss().backward()  # the first call of a kind is audited, which reads its tensors
        imitated_device.transfers.clear()
        imitated_device.operations.clear()
        result = loss()
        assert len(imitated_device.transfers) == 1, imitated_device.transfers
        result.backward()
        assert len(imitated_device.transfers) == 1, imitated_device.transfers
        assert not [
            name for name in imitated_device.operations if "nll" in name or "softmax" in name
        ]


def the_doctor_names_the_kernel_and_the_cpu_cures_it():
    model = torch.nn.Linear(8, 5).to(DEVICE)
    x, y = torch.randn(6, 8).to(DEVICE), torch.randint(5, (6,)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    suregrad.preflight(model, lambda: F.cross_entropy(model(x), y), optimizer)
    report = suregrad.diagnose(
        model, lambda: F.cross_entropy(model(x), y, reduction="none").mean(), optimizer
    )
    (finding,) = report.findings
    assert finding.op == "aten.nll_loss_backward.default"
    assert finding.cures == {"the CPU": "cures it"}, finding.cures
    assert model.weight.device == DEVICE


torch.manual_seed(0)
the_device_is_faulty()
check_the_weighted_answer_loss(RUNNER)
every_option_works()
forward_transfers_once_and_backward_never()
the_doctor_names_the_kernel_and_the_cpu_cures_it()
print("all checks ran")
