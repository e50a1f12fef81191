"""A call that is repeated many times is checked more cheaply, and still in every row and column."""

from types import SimpleNamespace

import pytest
import torch

from suregrad.doctor.reference import blas
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments

aten = torch.ops.aten
CALLS = {
    "product": lambda: (aten.mm.default, (torch.randn(456, 576), torch.randn(576, 576))),
    "elementwise": lambda: (aten.mul.Tensor, (torch.randn(456, 576), torch.randn(456, 576))),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_one_wrong_row_or_column_is_found_at_a_late_call(name, dim):
    (operation, args), checker = CALLS[name](), Checker()
    right = operation(*args)
    verdicts = [checker.begin(operation, Arguments(args, {}))(right) for _ in range(12)]
    assert not any(each.mismatch for each in verdicts)
    assert verdicts[0].compared > verdicts[1].compared > verdicts[-1].compared > 0
    for place in range(5, 456, 50):
        wrong = right.clone()
        wrong.select(dim, place).mul_(1.5)
        assert checker.begin(operation, Arguments(args, {}))(wrong).mismatch


def test_numpy_gets_its_threads_back(monkeypatch):
    counts = [8]
    pool = SimpleNamespace(get_num_threads=lambda: counts[-1], set_num_threads=counts.append)
    monkeypatch.setattr(blas, "pools", lambda: [pool])
    with blas.with_few_threads(long_products=True), blas.with_few_threads(long_products=False):
        pass
    with pytest.raises(KeyboardInterrupt), blas.with_few_threads(long_products=False):
        raise KeyboardInterrupt
    assert counts == [8, 4, 8, 1, 8]
