"""The checks that test_vendor_operators.py runs in a process of their own."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import suregrad
import vendor_device
from imitated_device import DEVICE

VENDORS_OPERATORS = """
    linear linear_backward _mps_convolution mps_convolution_backward max_pool2d max_pool2d_backward
    _lstm_mps lstm_mps_backward _cudnn_rnn _cudnn_rnn_backward
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
"""


class Reader(nn.Module):
    """Classifies an image by reading its rows."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.convolution = nn.Conv2d(1, 2, 3, padding=1)
        self.lstm = nn.LSTM(8, 4, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(8, 8, num_layers=2, batch_first=True, dropout=dropout)
        self.distances = nn.Parameter(torch.randn(1, 1, 4, 4))
        self.cell, self.head = nn.LSTMCell(8, 8), nn.Linear(8, 3)

    def forward(self, images):
        rows = F.max_pool2d(self.convolution(images), 2).transpose(1, 2).flatten(2)
        x = self.gru(self.lstm(rows)[0])[0][:, None]
        x = F.scaled_dot_product_attention(x, x, x, self.distances.expand(len(x), 1, 4, 4))
        state = x[:, 0, 0], x[:, 0, 1]
        return self.head(self.cell(x[:, 0, 2] + x[:, 0, 3], state)[0])


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 3))


def diagnose(make_model):
    torch.manual_seed(0)
    model = make_model().to(DEVICE)
    images, labels = torch.randn(6, 1, 8, 8).to(DEVICE), (torch.arange(6) % 3).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return suregrad.diagnose(
        model, lambda: F.cross_entropy(model(images), labels), optimizer, steps=1
    )


def a_healthy_device_is_ok_and_every_operator_is_verified():
    report = diagnose(Reader)
    assert report.ok, str(report)
    assert not report.findings, str(report)
    assert vendor_device.called == set(VENDORS_OPERATORS.split())
    assert not report.unchecked, str(report)


def a_fault_is_named(make_model, name, change):
    with vendor_device.faulty(name, change):
        report = diagnose(make_model)
    first = report.findings[0]
    assert (report.ok, first.kind) == (False, "wrong_result"), str(report)
    assert first.op == f"aten.{name}.default", str(report)


def dropout_inside_a_kernel_is_unchecked():
    unchecked = "\n".join(diagnose(lambda: Reader(dropout=0.5)).unchecked)
    for name in ("_cudnn_rnn", "_cudnn_rnn_backward"):
        assert f"aten.{name}.default (1 call): its dropout mask stays inside" in unchecked, (
            unchecked
        )


a_healthy_device_is_ok_and_every_operator_is_verified()
a_fault_is_named(perceptron, "linear_backward", torch.zeros_like)
if "--every-operator" in sys.argv:
    dropout_inside_a_kernel_is_unchecked()
    for operator in VENDORS_OPERATORS.split():
        a_fault_is_named(Reader, operator, lambda x: 2 * x)
print("all checks ran")
