"""Custom Functions and operators whose backward does not match their forward."""

import numpy as np
import pytest
import torch
from torch import nn

import suregrad
from setups import Apply, classifier, mlp, only_error


class HiddenKernel(torch.autograd.Function):
    """Computes in NumPy, out of the dispatcher's sight, as an extension would."""

    corrupt = staticmethod(lambda gradient: gradient)

    @staticmethod
    def forward(ctx, x, kernel, recurrent_kernel, bias):
        x, a, b, c = (each.detach().numpy() for each in (x, kernel, recurrent_kernel, bias))
        ctx.kept = x, np.tanh(x @ a + np.sin(x) @ b + c)
        return torch.from_numpy(ctx.kept[1].copy())

    @staticmethod
    def backward(ctx, upstream):
        x, y = ctx.kept
        slope = upstream.numpy() * (1 - y * y)
        found = (torch.from_numpy(HiddenKernel.corrupt(each.T @ slope)) for each in (x, np.sin(x)))
        return None, *found, torch.from_numpy(slope.sum(0))


class FusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 16) / 4)
        self.recurrent_kernel = nn.Parameter(torch.randn(8, 16) / 4)
        self.bias = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return HiddenKernel.apply(x, self.kernel, self.recurrent_kernel, self.bias)


@pytest.mark.parametrize(
    ("corrupt", "kind"),
    [
        (np.zeros_like, "wrong_result"),
        (lambda x: 1.2 * x, "wrong_result"),
        (lambda x: np.ascontiguousarray(x[::-1]), "wrong_result"),
        (lambda x: x * np.nan, "non_finite"),
    ],
)
def test_a_function_with_wrong_weight_gradients(corrupt, kind, monkeypatch):
    setup = classifier(nn.Sequential(FusedLayer(), nn.Linear(16, 5)))
    assert suregrad.diagnose(*setup).ok
    monkeypatch.setattr(HiddenKernel, "corrupt", staticmethod(corrupt))
    finding = only_error(setup, kind)
    assert (finding.op, finding.module, finding.phase) == ("HiddenKernelBackward", "0", "backward")
    assert finding.parameters == ["0.kernel", "0.recurrent_kernel"]


def test_a_library_operator_with_a_wrong_backward():
    @torch.library.custom_op("example::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(
        lambda ctx, upstream: upstream, setup_context=lambda ctx, inputs, output: None
    )
    finding = only_error(classifier(mlp(Apply(square))), "wrong_result")
    assert "square" in finding.op
    assert finding.parameters == ["0.weight", "0.bias"]


def test_the_saved_script_of_a_function(tmp_path, monkeypatch):
    monkeypatch.setattr(HiddenKernel, "corrupt", staticmethod(np.zeros_like))
    setup = classifier(nn.Sequential(FusedLayer(), nn.Linear(16, 5)))
    script = only_error(setup, "wrong_result", save_to=tmp_path).reproducer
    for status in ("1", "0"):
        with pytest.raises(SystemExit, match=status):
            exec((tmp_path / "reproduce.py").read_text(), {"__file__": script})
        monkeypatch.undo()
