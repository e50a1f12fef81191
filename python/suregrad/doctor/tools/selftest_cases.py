"""The operations that training relies on, as small programs over a [rows, columns] problem."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad.losses.functional import linear_cross_entropy

LAYOUTS = "contiguous", "transposed", "sliced", "expanded", "offset"
REDUCTIONS = "none", "mean", "sum"


class Problem(NamedTuple):
    """Makes a case's tensors. NumPy draws their values, since the device may be faulty."""

    rows: int
    columns: int
    layout: str
    dtype: torch.dtype
    device: torch.device
    generator: np.random.Generator

    def _laid_out(self, draw: Callable[[Any], Any], shape: Any, dtype: torch.dtype) -> Tensor:
        """The layout is a view that is taken on the device, so no copy can undo it."""
        shape, layout = shape or (self.rows, self.columns), self.layout
        stored = {
            "transposed": shape[::-1],
            "sliced": (*shape[:-1], 2 * shape[-1] + 1),
            "expanded": (1, *shape[1:]),
            "offset": (math.prod(shape) + 3,),
        }.get(layout, shape)
        x = torch.from_numpy(draw(stored)).to(dtype).to(self.device)
        if layout == "transposed":
            return x.permute(*reversed(range(x.ndim)))
        if layout == "offset":
            return x[3:].view(shape)
        return x[..., 1::2] if layout == "sliced" else x.expand(shape)

    def values(self, *shape: int) -> Tensor:
        draw = functools.partial(self.generator.standard_normal, dtype=np.float32)
        return self._laid_out(draw, shape, self.dtype)

    def leaf(self, *shape: int) -> Tensor:
        return self.values(*shape).requires_grad_()

    def indices(self, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self._laid_out(functools.partial(self.generator.integers, 0, high), shape, dtype)

    def mask(self, *shape: int) -> Tensor:
        return self._laid_out(lambda stored: self.generator.random(stored) < 0.5, shape, torch.bool)

    def labels(self, *shape: int) -> Tensor:
        """Random labels, of which about a fifth are -100 and so ignored. The first never is."""

        def draw(stored: Any) -> Any:
            labels = self.generator.integers(self.columns, size=stored)
            labels.reshape(-1)[2::5] = -100
            return labels

        return self._laid_out(draw, shape or (self.rows,), torch.int64)

    def writable(self) -> "Problem":
        """For an operation's output, whose elements cannot share memory."""
        return self._replace(layout="contiguous") if self.layout == "expanded" else self


Case = Callable[[Problem], Any]


def _attention(p: Problem, masked: bool) -> Tensor:
    length = min(p.columns, 257)
    query, key, value = (p.leaf(2, 2, length, 8) for _ in range(3))
    mask = p.values(length, length) if masked else None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=not masked)


def _batch_norm(p: Problem) -> Tensor:
    running = [torch.ones(3, dtype=p.dtype, device=p.device) for _ in range(2)]
    x = p.leaf(p.rows + 1, 3, p.columns)
    return F.batch_norm(x, running[0], running[1], p.leaf(3), p.leaf(3), training=True)


def _lstm(p: Problem) -> Any:
    layer = nn.LSTM(min(p.columns, 129), 17, device=p.device, dtype=p.dtype)
    return layer(p.leaf(3, p.rows, layer.input_size))[0]


def _update(kind: Any, options: dict[str, Any], p: Problem) -> None:
    """Optimizers get dense tensors, but in any order of dimensions."""
    parameters = [nn.Parameter(p.values().clone()), nn.Parameter(p.values(p.columns).clone())]
    optimizer = kind(parameters, lr=0.1, **options)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter).copy_(p.values(*parameter.shape))
        nn.utils.clip_grad_norm_(parameters, 100.0)
        optimizer.step()


def _integers(p: Problem) -> None:
    for dtype in (torch.int64, torch.int32):
        x, y = p.indices(1000, dtype=dtype), p.indices(9, dtype=dtype)
        for function in (torch.add, torch.mul, torch.maximum, torch.eq, torch.ne, torch.lt):
            function(x, y)
        _ = x // 7, x % 7, x.clamp(5, 500), x.sum(1), x.amax(0), x.cumsum(1), x.to(p.dtype)


def _booleans(p: Problem) -> None:
    x, y = p.mask(), p.mask()
    _ = x & y, x | y, ~x, x.any(0), x.all(1), x.sum(), x.long(), x.to(p.dtype), p.values() > 0


def _in_place(p: Problem) -> None:
    """The steps of optimizers and losses, written into views."""
    new = p.writable().values
    for method in (Tensor.copy_, Tensor.add_, Tensor.sub_, Tensor.mul_):
        method(new(), p.values())
    new().addcmul_(p.values(), p.values(), value=0.5)
    new().addcdiv_(p.values(), p.values().abs() + 0.5, value=-0.5)
    new().lerp_(p.values(), 0.25)
    _ = new().zero_(), new().fill_(2), new().clamp_(min=0), new().exp_()
    new().masked_fill_(p.mask(), 3)
    p.writable().indices(9).copy_(p.indices(9))


def _scattering(p: Problem) -> list[Tensor]:
    """Where an element is overwritten, no position repeats: either value might win."""
    one_each, rows = p.indices(p.columns, p.rows, 1), p.indices(p.rows, 4)
    return [
        p.leaf().scatter(1, one_each, p.leaf(p.rows, 1)),
        p.leaf().scatter_add(1, p.indices(p.columns, p.rows, 3), p.leaf(p.rows, 3)),
        p.leaf().index_put((rows,), p.leaf(4, p.columns), accumulate=True),
        p.leaf().index_copy(0, rows[:1], p.leaf(1, p.columns)),
    ]


_UNARY: list[Callable[[Tensor], Tensor]] = [torch.exp, torch.tanh, torch.sigmoid, torch.sin]
_UNARY += [torch.cos, torch.neg, torch.abs, F.relu, F.silu, F.gelu, F.softplus]

CASES: dict[str, Case] = {
    "activations": lambda p: [function(p.leaf()) for function in _UNARY],
    "gelu with tanh": lambda p: F.gelu(p.leaf(), approximate="tanh"),
    "powers": lambda p: [f(p.leaf().abs() + 0.5) for f in (torch.log, torch.sqrt, torch.rsqrt)],
    "arithmetic": lambda p: (p.leaf() + p.leaf(p.columns)) * p.leaf() / (p.leaf().pow(2) + 1) - 2,
    "mixed dtypes": lambda p: [p.leaf() * p.mask(), p.leaf() + p.indices(9, p.columns)],
    "casts": lambda p: p.leaf().float().to(p.dtype).contiguous(),
    "masks": lambda p: torch.where(p.mask(), p.leaf(), p.leaf().masked_fill(p.mask(), -9.0)),
    "clamp": lambda p: p.leaf().clamp(-0.5, 0.5),
    "sums": lambda p: [f(p.leaf(), d) for f in (torch.sum, torch.mean) for d in (0, 1, (0, 1))],
    "extremes": lambda p: [p.leaf().max(1)[0], p.leaf().amax(0), p.leaf().argmax(1)],
    "ranking": lambda p: [p.leaf().topk(min(p.columns, 3))[0], p.leaf().sort()[0]],
    "norms": lambda p: [torch.linalg.vector_norm(p.leaf(), dim=dim) for dim in (None, 1)],
    "cumsum": lambda p: p.leaf().cumsum(0),
    "softmax": lambda p: [f(p.leaf(), dim) for f in (F.softmax, F.log_softmax) for dim in (0, 1)],
    "logsumexp": lambda p: p.leaf().logsumexp(1),
    "layer_norm": lambda p: F.layer_norm(
        p.leaf(), [p.columns], p.leaf(p.columns), p.leaf(p.columns)
    ),
    "rms_norm": lambda p: F.rms_norm(p.leaf(), [p.columns], p.leaf(p.columns), 1e-6),
    "group_norm": lambda p: F.group_norm(
        p.leaf(2, 4, p.columns).contiguous(), 2, p.leaf(4), p.leaf(4)
    ),
    "batch_norm": _batch_norm,
    "linear": lambda p: F.linear(p.leaf(), p.leaf(13, p.columns), p.leaf(13)),
    "matmul": lambda p: [
        p.leaf().T @ p.leaf(p.rows, 5),
        p.leaf(2, 3, p.rows) @ p.leaf(2, p.rows, p.columns),
    ],
    "convolution": lambda p: F.conv2d(
        p.leaf(2, 3, p.rows, min(p.columns, 129)), p.leaf(4, 3, 3, 3), p.leaf(4), padding=1
    ),
    "pooling": lambda p: [
        f(p.leaf(1, 2, p.rows + 1, p.columns + 1), 2) for f in (F.max_pool2d, F.avg_pool2d)
    ],
    "causal attention": functools.partial(_attention, masked=False),
    "masked attention": functools.partial(_attention, masked=True),
    "lstm": _lstm,
    "embedding": lambda p: F.embedding(p.indices(p.rows, 2, 9), p.leaf()),
    "gather": lambda p: p.leaf().gather(1, p.indices(p.columns, p.rows, 3)),
    "indexing": lambda p: [p.leaf()[p.indices(p.rows, 7)], p.leaf()[p.mask()], p.leaf()[:, 1:]],
    "index_add": lambda p: p.leaf().index_add(0, p.indices(p.rows, 3), p.leaf(3, p.columns)),
    "index_select": lambda p: [
        p.leaf().index_select(0, p.indices(p.rows, 5)),
        p.leaf().index_select(1, p.indices(p.columns, 5, dtype=torch.int32)),
    ],
    "scattering": _scattering,
    "nonzero": lambda p: [p.mask().nonzero(), p.indices(2, p.rows * p.columns).nonzero()],
    "masked_select": lambda p: p.leaf().masked_select(p.mask()),
    "integers": _integers,
    "booleans": _booleans,
    "in place": _in_place,
    "causal masks": lambda p: [p.mask().tril(), p.leaf().triu(1)],
    "joining": lambda p: F.pad(torch.cat([p.leaf(), p.leaf()], 1), (1, 2)),
    "dropout": lambda p: F.dropout(p.leaf(), 0.25),
}

# These also get a very tall problem, in which a 16-bit layer_norm would lose its sums to rounding.
TALL_CASES = "softmax", "nonzero", "cross_entropy with reduction=none"
LENGTH_CASES = *TALL_CASES, "layer_norm"  # and these get rows of many more lengths

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": lambda p, **k: F.cross_entropy(p.leaf(), p.labels(), **k),
    "weighted cross_entropy": lambda p, **k: F.cross_entropy(
        p.leaf(), p.labels(), p.values(p.columns).abs() + 0.5, label_smoothing=0.1, **k
    ),
    "cross_entropy over positions": lambda p, **k: F.cross_entropy(
        p.leaf(p.rows, p.columns, 3), p.labels(p.rows, 3), **k
    ),
    "mse_loss": lambda p, **k: F.mse_loss(p.leaf(), p.values(), **k),
    "binary_cross_entropy_with_logits": lambda p, **k: F.binary_cross_entropy_with_logits(
        p.leaf(), p.mask().to(p.dtype), **k
    ),
    "suregrad.linear_cross_entropy": lambda p, **k: linear_cross_entropy(
        p.leaf(p.rows, 9), p.leaf(p.columns, 9), p.labels(), **k
    ),
}
for (_name, _loss), _reduction in itertools.product(_LOSSES.items(), REDUCTIONS):
    CASES[f"{_name} with reduction={_reduction}"] = functools.partial(_loss, reduction=_reduction)

for _kind, _options in ((torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})):
    for _style, _choice in (
        ("plain", {"foreach": False}),
        ("foreach", {"foreach": True}),
        ("fused", {"fused": True}),
    ):
        CASES[f"{_style} {_kind.__name__}"] = functools.partial(_update, _kind, _options | _choice)
