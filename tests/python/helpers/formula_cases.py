"""Small programs that between them call every operation that the doctor has a formula for.

Each takes a `Problem`. Those in `DIFFERENTIATED` also run backward. Those in `DIRECT` run in
inference mode, where torch hands on composite operations without taking them apart.
"""

import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from suregrad._core import torch_private
from suregrad.layers import attention, operators, rotary
from suregrad.layers.linear import Projection, linear, mlp
from suregrad.layers.norm import Norm

aten = torch.ops.aten


def _unwatched(method):
    """The operations that make a case's inputs are not part of the case."""

    @functools.wraps(method)
    def hidden(*args, **kwargs):
        with torch_private.unobserved():
            return method(*args, **kwargs)

    return hidden


class Problem(NamedTuple):
    dtype: torch.dtype
    tokens: int = 2048
    width: int = 512
    vocab: int = 8192
    length: int = 256  # of a sequence
    side: int = 32  # of an image

    @_unwatched
    def normal(self, *shape, std=1.0):
        return (torch.randn(shape or (self.tokens, self.width)) * std).to(self.dtype)

    @_unwatched
    def uniform(self, low, high, *shape):
        return torch.empty(shape or (self.tokens, self.width)).uniform_(low, high).to(self.dtype)

    def leaf(self, *shape, std=1.0):
        return self.normal(*shape, std=std).requires_grad_()

    def weight(self, *shape):
        return self.leaf(*shape, std=shape[-1] ** -0.5)

    @_unwatched
    def ids(self, high, *shape):
        return torch.randint(high, shape or (self.tokens, self.width))

    @_unwatched
    def mask(self):
        return self.ids(2) > 0

    @_unwatched
    def special(self):
        return self.normal() / self.ids(2) * self.ids(2)

    def image(self, channels=32):
        return self.leaf(8, channels, self.side, self.side)

    def volume(self):
        return self.leaf(2, 4, self.side, self.side, self.side)

    def heads(self, count=4):
        return self.leaf(2, count, self.length, 64)

    @_unwatched
    def labels(self):
        return self.ids(self.vocab, self.length // 2).index_fill(0, torch.tensor(1), -100)


def tiny(dtype):
    return Problem(dtype, tokens=16, width=16, vocab=24, length=8, side=8)


def _each(names, arguments):
    """A case for each of these operations, which take the same arguments."""

    def call(name, p):
        return functools.reduce(getattr, name.split("."), aten)(*arguments(p))

    return {name: functools.partial(call, name) for name in names.split()}


def _statistics(p, channels=32):
    return p.normal(channels), p.uniform(0.5, 2, channels)


def _fused_step(kind, p, **options):
    parameter = nn.Parameter(p.weight(p.tokens, p.width))
    optimizer = kind([parameter], lr=1e-2, weight_decay=0.1, fused=True, **options)
    for _ in range(2):
        parameter.grad = p.normal()
        optimizer.step()


def _grouped_product(p):
    offsets = torch.tensor([p.tokens // 4, p.tokens], dtype=torch.int32)
    return aten._grouped_mm(p.normal(), p.normal(2, p.width, p.width), offsets)


def _device_batch_norm(vendor, p):
    x, weight, running = p.image().detach(), p.normal(32), _statistics(p)
    forward = getattr(aten, f"{vendor}_batch_norm")
    saved = forward(x, weight, p.normal(32), *running, True, 0.1, 1e-5)[1:3]
    reserve = [torch.empty(0)] if vendor == "cudnn" else []
    backward = getattr(aten, f"{vendor}_batch_norm_backward")
    backward(x, p.image().detach(), weight, *running, *saved, 1e-5, *reserve)


def _device_rms_norm(p):
    x, weight = p.normal(), p.normal(p.width)
    _, rstd = aten._fused_rms_norm(x, [p.width], weight, 1e-6)
    aten._fused_rms_norm_backward(p.normal(), x, [p.width], rstd, weight, [True, True])


def _cpu_rms_norm_backward(upstream, x, shape, rstd, weight, mask):
    normal, scaled = x.float() * rstd, upstream.float() * weight
    to_x = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return to_x.to(x.dtype), (upstream * normal).sum(0).to(x.dtype)


def run_on_cpu(operation, args, kwargs):
    """Runs an operation. One that only accelerators have is put together from the CPU's."""
    name = operation._schema.name.removeprefix("aten::")
    if name in ("cudnn_batch_norm", "miopen_batch_norm"):
        found = aten.native_batch_norm(*args)
    elif name in ("cudnn_batch_norm_backward", "miopen_batch_norm_backward"):
        x, upstream, *rest = args
        found = aten.native_batch_norm_backward(upstream, x, *rest[:5], True, rest[5], [True] * 3)
    elif name == "_fused_rms_norm_backward":
        found = _cpu_rms_norm_backward(*args)
    else:
        return operation(*args, **kwargs)
    kinds = [str(each.type) for each in operation._schema.returns[len(found) :]]
    return (*found, *(torch.empty(0) if kind == "Tensor" else 0 for kind in kinds))


def _rows(p):
    return p.ids(p.tokens // 4, p.tokens)


DIRECT = {
    **_each(
        "exp expm1 exp2 tanh erf erfc sigmoid sin cos tan sinh cosh atan asinh neg abs relu sign "
        "sgn floor ceil trunc round signbit silu gelu clone lift_fresh_copy zeros_like ones_like "
        "zero_ tril triu sum mean amax amin max min argmax argmin sort linalg_vector_norm "
        "var.correction var_mean.correction",
        lambda p: [p.normal(std=2)],
    ),
    **_each("log log2 log10 log1p sqrt rsqrt reciprocal acosh", lambda p: [p.uniform(1, 9)]),
    **_each("asin acos atanh", lambda p: [p.uniform(-0.9, 0.9)]),
    **_each("isnan isinf isfinite isposinf isneginf nan_to_num", lambda p: [p.special()]),
    **_each(
        "add add_ sub rsub mul div true_divide hypot logaddexp atan2 maximum minimum clamp_min "
        "clamp_max lt le gt ge sigmoid_backward tanh_backward silu_backward gelu_backward copy_",
        lambda p: [p.normal(), p.normal()],
    ),
    **_each("floor_divide remainder fmod", lambda p: [p.normal(std=4), p.uniform(1, 2)]),
    **_each(
        "eq ne equal bitwise_and bitwise_or bitwise_xor __and__ __iand__ __or__ __ior__ __xor__",
        lambda p: [p.ids(4), p.ids(4)],
    ),
    **_each("logical_and logical_or logical_xor", lambda p: [p.mask(), p.mask()]),
    **_each("logical_not bitwise_not any all _is_any_true _is_all_true", lambda p: [p.mask()]),
    **_each("addcmul addcdiv lerp", lambda p: [p.normal(), p.normal(), p.uniform(0.2, 1)]),
    **_each(
        "sum.dim_IntList mean.dim max.dim min.dim argmax.default cumsum",
        lambda p: [p.normal(), 0],
    ),
    **_each("_softmax _log_softmax", lambda p: [p.normal(p.length, p.vocab, std=3), 1, False]),
    **_each("_foreach_max _foreach_norm", lambda p: [[p.normal(), p.normal(p.width)]]),
    **_each("index _unsafe_index", lambda p: [p.normal(), [_rows(p)]]),
    **_each(
        "index_put _index_put_impl_ _unsafe_index_put",
        lambda p: [p.normal(), [_rows(p)], p.normal(), True],
    ),
    **_each("scatter_add", lambda p: [p.normal(), 0, p.ids(4), p.normal()]),
    **_each("scatter", lambda p: [p.normal(), 1, p.normal().argsort(1), p.normal()]),
    **_each("gather", lambda p: [p.normal(), 1, p.ids(p.width)]),
    **_each("index_select", lambda p: [p.normal(), 0, _rows(p)]),
    **_each("index_add", lambda p: [p.normal(4, p.width), 0, p.ids(4, p.tokens), p.normal()]),
    **_each("nonzero", lambda p: [p.mask()]),
    **_each("masked_select", lambda p: [p.normal(), p.mask()]),
    **_each("masked_scatter", lambda p: [p.normal(), p.mask(), p.normal()]),
    **_each("masked_fill", lambda p: [p.normal(), p.mask(), -9.0]),
    **_each("bincount", lambda p: [p.ids(8, p.vocab), p.normal(p.vocab)]),
    **_each("histc", lambda p: [p.ids(64, p.tokens).to(p.dtype), 64, -0.5, 63.5]),
    **_each("pow", lambda p: [p.uniform(0.5, 3), 1.7]),
    **_each("prod", lambda p: [p.uniform(0.5, 2, p.tokens, 8), 1]),
    **_each("topk", lambda p: [p.normal(), 4]),
    **_each("clamp", lambda p: [p.normal(), -0.5, 0.5]),
    **_each("threshold_backward", lambda p: [p.normal(), p.normal(), 0]),
    **_each("where.self", lambda p: [p.mask(), p.normal(), p.normal()]),
    **_each("where.ScalarSelf", lambda p: [p.mask(), 2.0, p.normal()]),
    **_each("where.ScalarOther", lambda p: [p.mask(), p.normal(), 2.0]),
    **_each("where.Scalar", lambda p: [p.mask(), 2.0, 3.0]),
    **_each("_local_scalar_dense", lambda p: [p.normal(1)]),
    **_each("bernoulli_.float bernoulli.p", lambda p: [p.normal(), 0.7]),
    **_each("native_dropout", lambda p: [p.normal(), 0.3, True]),
    **_each("native_dropout_backward", lambda p: [p.normal(), p.mask(), 2.0]),
    **_each("_safe_softmax", lambda p: [p.normal(), 1]),
    **_each("new_zeros new_ones", lambda p: [p.normal(1), [p.tokens, p.width]]),
    **_each("full_like fill_", lambda p: [p.normal(), 0.3]),
    **_each("new_full", lambda p: [p.normal(1), [p.tokens, p.width], 0.3]),
    **_each("cat stack", lambda p: [[p.normal(), p.normal()], 1]),
    **_each("slice_backward", lambda p: [p.normal(), [p.tokens, p.width + 1], 1, 0, -1, 1]),
    **_each("select_backward", lambda p: [p.normal(), [2, p.tokens, p.width], 0, 1]),
    **_each("slice_scatter", lambda p: [p.normal(), p.normal(4, p.width), 0, 0, 4]),
    **_each("select_scatter", lambda p: [p.normal(), p.normal(p.width), 0, 1]),
    **_each("constant_pad_nd", lambda p: [p.normal(), [1, 2], 0.5]),
    **_each("repeat", lambda p: [p.normal(), [1, 2]]),
    **_each("roll", lambda p: [p.normal(), [3], [1]]),
    **_each("mm", lambda p: [p.normal().T, p.normal()]),
    **_each("bmm", lambda p: [p.normal(4, 64, p.tokens), p.normal(4, p.tokens, 64)]),
    **_each("mv", lambda p: [p.normal(), p.normal(p.width)]),
    **_each("dot vdot", lambda p: [p.uniform(-1, 2, p.vocab), p.uniform(-1, 2, p.vocab)]),
    **_each("addmm", lambda p: [p.normal(64), p.normal(), p.normal(p.width, 64)]),
    **_each("addmv", lambda p: [p.normal(p.tokens), p.normal(), p.normal(p.width)]),
    **_each(
        "baddbmm addbmm",
        lambda p: [p.normal(64), p.normal(32, 64, p.width), p.normal(32, p.width, 64)],
    ),
    **_each(
        "_amp_foreach_non_finite_check_and_unscale_",
        lambda p: [[p.normal()], torch.zeros(1), torch.full([1], 0.25)],
    ),
    **_each(
        "_amp_update_scale_",
        lambda p: [torch.full([1], 64.0), torch.ones(1).int(), torch.zeros(1), 2.0, 0.5, 9],
    ),
    "flip": lambda p: aten.flip(p.normal(), [0]),
    "where.self_out": lambda p: torch.where(p.mask(), p.normal(), p.normal(), out=p.normal()),
    "_to_copy": lambda p: aten._to_copy(p.normal(), dtype=torch.float16),
    "zeros": lambda p: torch.zeros(p.tokens, p.width, dtype=p.dtype),
    "ones": lambda p: torch.ones(p.tokens, p.width, dtype=p.dtype),
    "full": lambda p: torch.full((p.tokens, p.width), 0.3, dtype=p.dtype),
    "scalar_tensor": lambda p: torch.scalar_tensor(0.3, dtype=p.dtype),
    "arange": lambda p: torch.arange(p.vocab, dtype=p.dtype),
    "_convolution": lambda p: aten._convolution(
        p.image(), p.normal(8, 32, 3, 3), None, [1], [1], [1], False, [0], 1, *[False] * 4
    ),
    "_grouped_mm": _grouped_product,
    "_fused_adam": functools.partial(_fused_step, torch.optim.Adam, amsgrad=True),
    "_fused_adamw": functools.partial(_fused_step, torch.optim.AdamW),
    "_fused_sgd": functools.partial(_fused_step, torch.optim.SGD, momentum=0.9),
    "_fused_rms_norm": _device_rms_norm,
    **{f"{x}_batch_norm": functools.partial(_device_batch_norm, x) for x in ("cudnn", "miopen")},
}


def _projection(p, outputs, inputs):
    adapter = p.weight(8, inputs), p.weight(outputs, 8)
    return Projection(p.weight(outputs, inputs), p.leaf(outputs), *adapter, 0.5)


def _own_mlp(p):
    sizes = (p.width, 2 * p.width), (2 * p.width, p.width), (2 * p.width, p.width)
    return mlp(p.leaf(p.length, p.width), "silu", [_projection(p, *x) for x in sizes], None)


def _own_rotary(p):
    angles = p.uniform(0, 40, p.length, 64)
    return rotary.rotate(p.heads(), angles.cos(), angles.sin(), False, p.dtype)


def _head(p):
    return p.leaf(p.length // 2, p.width // 2), p.weight(p.vocab, p.width // 2)


def _lstm(kind, p):
    return kind(64, 64).to(p.dtype)(p.leaf(p.length // 4, 8, 64))


def _nll(p, reduction, *positions):
    scores = p.normal(p.tokens, 16, *positions).log_softmax(1).requires_grad_()
    labels = p.ids(16, p.tokens, *positions)
    return F.nll_loss(scores, labels, p.uniform(0.5, 2, 16), reduction=reduction)


def _pool(function, p, *options, dims=2):
    x = p.image() if dims == 2 else p.volume()
    # The CPU has no 16-bit kernel for this one.
    return function(x.float() if function is F.avg_pool3d else x, *options)


DIFFERENTIATED = {
    "softmax": lambda p: p.leaf(p.length, p.vocab, std=3).softmax(1),
    "log_softmax": lambda p: p.leaf(p.length, p.vocab, std=3).log_softmax(1),
    "embedding": lambda p: F.embedding(p.ids(p.vocab, p.tokens), p.leaf(p.vocab, p.width)),
    "embedding of few ids": lambda p: F.embedding(p.ids(2, p.tokens), p.leaf(2, p.width)),
    **{f"nll, {x}": functools.partial(_nll, reduction=x) for x in ("none", "mean", "sum")},
    "nll over positions": lambda p: _nll(p, "mean", 4, 4),
    # Policy gradients give it scores of both signs.
    "nll of signed scores": lambda p: F.nll_loss(p.leaf(p.tokens, 16), p.ids(16, p.tokens)),
    "layer_norm": lambda p: F.layer_norm(p.leaf(), [p.width], p.leaf(p.width), p.leaf(p.width)),
    "group_norm": lambda p: F.group_norm(p.image(), 4, p.leaf(32), p.leaf(32)),
    "batch_norm": lambda p: F.batch_norm(p.image(), *_statistics(p), p.leaf(32), p.leaf(32), True),
    "convolution": lambda p: F.conv2d(p.image(), p.leaf(32, 32, 3, 3), p.leaf(32), padding=1),
    "transposed convolution": lambda p: F.conv_transpose2d(p.image(), p.leaf(32, 8, 2, 2), None, 2),
    "max_pool2d": lambda p: _pool(F.max_pool2d, p, 3, 2),
    "max_pool3d": lambda p: _pool(F.max_pool3d, p, 3, 2, dims=3),
    "adaptive_max_pool2d": lambda p: _pool(F.adaptive_max_pool2d, p, 3),
    "adaptive_max_pool3d": lambda p: _pool(F.adaptive_max_pool3d, p, 3, dims=3),
    "avg_pool2d": lambda p: _pool(F.avg_pool2d, p, p.side // 2, 2),
    "avg_pool3d": lambda p: _pool(F.avg_pool3d, p, 3, 2, dims=3),
    "adaptive_avg_pool2d": lambda p: _pool(F.adaptive_avg_pool2d, p, 3),
    "adaptive_avg_pool3d": lambda p: _pool(F.adaptive_avg_pool3d, p, 2, dims=3),
    "attention": lambda p: F.scaled_dot_product_attention(p.heads(), p.heads(), p.heads()),
    "lstm": functools.partial(_lstm, nn.LSTM),
    "own lstm": functools.partial(_lstm, suregrad.LSTM),
    "own loss": lambda p: suregrad.linear_cross_entropy(*_head(p), p.labels()),
    "own loss, frozen head": lambda p: suregrad.linear_cross_entropy(
        _head(p)[0], _head(p)[1].detach(), p.labels()
    ),
    "own loss per token": lambda p: suregrad.linear_cross_entropy(
        *_head(p), p.labels(), linear_bias=p.leaf(p.vocab), reduction="none", label_smoothing=0.1
    ),
    "own token_stats": lambda p: suregrad.token_stats(*_head(p), p.labels()),
    "own token_logprobs": lambda p: suregrad.token_logprobs(
        *_head(p), p.ids(p.vocab, p.length // 2, 4)
    ),
    "own top_logprobs": lambda p: suregrad.top_logprobs(*_head(p), 5),
    "own divergence": lambda p: suregrad.linear_divergence(
        *_head(p), *(x.detach() for x in _head(p))
    ),
    "own linear": lambda p: linear(p.leaf(), _projection(p, p.width, p.width), None),
    "own mlp": _own_mlp,
    "own norm": lambda p: Norm(1e-5, 0.0, True).apply(
        p.leaf(), p.leaf(p.width), p.leaf(p.width), p.dtype
    ),
    "own rotary": _own_rotary,
    "own attention": lambda p: attention.attention(
        operators.Attention(p.heads(), p.heads(2), p.heads(2), None, 0.125, True)
    ),
}
