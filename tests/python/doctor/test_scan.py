"""The scan's binding, and the NumPy form that stands in where the C library is missing."""

import pytest
import torch

from support import DTYPES, at_an_odd_address
from suregrad.backends import library
from suregrad.doctor.scan import scan


@pytest.mark.parametrize("missing", ["", "no library"])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_it_agrees_with_float64(dtype, missing, monkeypatch):
    monkeypatch.setattr(library, "LOAD_ERROR", missing)
    x = torch.randn(301, 67).to(dtype)[1:, ::2].T
    x[0, :3] = torch.tensor([torch.nan, -torch.inf, 0])
    other = x.contiguous()
    other[5, 5] += 2
    found, finite = scan(x, other), x[x.isfinite()].double()
    assert found[:4] == (x.numel(), 1, 1, int((x == 0).sum()))
    assert (found.largest, found.different) == (finite.abs().max(), 1)
    assert found.norm == pytest.approx(float(finite.norm()), rel=1e-6)
    assert found.error_norm == pytest.approx(float(other[5, 5].double() - x[5, 5]), rel=1e-6)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_it_reads_a_tensor_at_an_odd_address(dtype):
    x = torch.randn(9, 7).to(dtype)
    odd = at_an_odd_address(x)
    assert scan(odd, odd) == scan(x, x)
