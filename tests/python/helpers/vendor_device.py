"""Makes the imitated device dispatch the vendors' operators, a few of each vendor's.

Importing this module changes the device for good, so only a process of its own does.
"""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_map_only

from imitated_device import DEVICE
from vendor_formula_cases import GRU, IMITATIONS

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_faults = {}
called = set()  # the names of the vendors' operators that have run


@contextlib.contextmanager
def faulty(name, change):
    """In the block, `change` is applied to each floating-point result of the operator."""
    _faults[name] = change
    try:
        yield
    finally:
        del _faults[name]


def _run(name, *args, **kwargs):
    def returned(x):
        spoils = name in _faults and x.is_floating_point()
        return (_faults[name](x) if spoils else x).to(DEVICE)

    called.add(name)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return tree_map_only(torch.Tensor, returned, IMITATIONS[name](*args, **kwargs))


# With a kernel of its own, `linear` or `max_pool2d` is no longer taken apart above autograd.
for _name in IMITATIONS:
    _library.impl(_name, functools.partial(_run, _name), "PrivateUse1")


def _conv2d(x, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    return aten._mps_convolution(x, weight, bias, padding, stride, dilation, groups)


def _lstm(*arguments):
    return aten._lstm_mps(*arguments)[:3]


def _gru(x, h, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    sizes = GRU, h.shape[-1], 0, layers
    options = batch_first, dropout, train, bidirectional, [], None
    return aten._cudnn_rnn(x, weights, 4 if has_biases else 2, None, h, None, *sizes, *options)[:2]


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    given = query, key, value, attn_mask, True, dropout_p, is_causal
    return aten._scaled_dot_product_efficient_attention(*given, scale=options.get("scale"))[0]


# torch makes these choices in C++, by the device's type.
_library.impl("conv2d", _conv2d, "AutogradPrivateUse1")
_library.impl("lstm.input", _lstm, "AutogradPrivateUse1")
_library.impl("gru.input", _gru, "AutogradPrivateUse1")
_library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
