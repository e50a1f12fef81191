"""Odd shapes and layouts, for the soft targets, the fused layers and a stack of LSTMs."""

import pytest
import torch

import features
from fusing import layer_calls
from support import assert_close, at_an_odd_address
from suregrad.layers import operators

pytestmark = pytest.mark.sweep


def expanded(x):
    return x[:1].expand_as(x) if x.ndim else x


def expanded_in_rows(x):
    return x[..., :1].expand_as(x) if x.ndim else x


def with_an_offset(x):
    return torch.cat([x.new_zeros(3), x.flatten()])[3:].view(x.shape)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]


def reversed_dimensions(x):
    order = [*range(x.ndim)][::-1]
    return x.permute(order).contiguous().permute(order)


def as_windows(x):
    """Its rows overlap in memory, as those of `unfold` do."""
    return x.contiguous().as_strided(x.shape, [1] * x.ndim)


def lazily_negated(x):
    """Its memory holds minus its values."""
    return torch.complex(x, -x).conj().imag if x.is_floating_point() else x


LAYOUTS = [
    expanded,
    expanded_in_rows,
    with_an_offset,
    with_gaps,
    reversed_dimensions,
    as_windows,
    lazily_negated,
    at_an_odd_address,
]


def assert_right(feature, tensors, layout=lambda x: x):
    def dense(x):
        return x.clone(memory_format=torch.contiguous_format)

    wide = [dense(x).double() if x.is_floating_point() else dense(x) for x in tensors]
    expected = feature.outcome(wide, lambda x: dense(layout(x)), feature.exact)
    for number, pair in enumerate(zip(feature.outcome(tensors, layout), expected, strict=True)):
        assert_close(*pair, 2e-5, f"result {number}", floor=0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("make", features.FEATURES)
def test_layouts(make, layout):
    feature = make((3, 7), 6, 19)
    assert_right(feature, [*map(layout, feature.tensors)], layout)
    assert_right(feature, [layout(feature.tensors[0]), *feature.tensors[1:]])


@pytest.mark.parametrize(
    "sizes",
    [
        ((0, 3), 4, 5),
        ((1, 1), 4, 5),
        ((2, 3), 1, 5),
        ((2, 3), 4, 1),
        ((1, 1), 1, 1),
        ((65, 1), 17, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("make", features.FEATURES)
def test_shapes(make, sizes):
    feature = make(*sizes)
    assert_right(feature, feature.tensors)


@pytest.mark.parametrize("make", features.FEATURES)
def test_an_upstream_gradient_of_zeros_that_has_no_memory(make):
    feature = make((3, 7), 6, 19)

    def signs(*tensors):
        result = feature.ours(*tensors)
        return torch.cat([result, result]).sgn()

    assert not any(x.any() for x in feature.outcome(function=signs)[1:])


def test_the_block_runs_on_every_kernel():
    with layer_calls() as calls:
        features.layers((3, 7), 6, 19).outcome()
    assert set(calls) == {
        x.name for x in vars(operators).values() if isinstance(x, operators.Operator)
    }
