"""Makes the CPU pass for a GPU: its plans, and its 16-bit products with float32 results.

The products are computed in float32 from the rounded operands. Real matrix units also truncate
their running sums, which is not imitated.
"""

import torch

from suregrad.backends import devices

_MM, _ADDMM = torch.mm, torch.addmm


def mm(left, right, out_dtype=None, out=None):
    if left.element_size() > 2:
        return _MM(left, right, out=out)
    product = _MM(left.float(), right.float()).to(out_dtype or left.dtype)
    return product if out is None else out.copy_(product)


def addmm(sums, left, right, out_dtype=None, out=None, **factors):
    if out_dtype is None and out is None:
        return _ADDMM(sums, left, right, **factors)
    result = _ADDMM(sums.float(), left.float(), right.float(), **factors).to(sums.dtype)
    return result if out is None else out.copy_(result)


def install(monkeypatch):
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(devices, "is_cpu", lambda device: False)
    monkeypatch.setattr(devices, "multiplies_16_bits", lambda device, dtype: True)
    monkeypatch.setattr(devices, "accumulates_16_bits", lambda device, dtype: True)
