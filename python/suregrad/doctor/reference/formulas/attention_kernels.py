"""Each device's attention operators: their layouts, masks and saved logsumexp.

`scaled_dot_product_attention` dispatches the `_scaled_dot_product_*` operators. Nested tensors,
`varlen_attn` and causal biases call the inner ones, which also take sliding windows and packed
sequences. A pack is treated here as one long sequence, with a mask that keeps its parts apart.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import attention
from suregrad.doctor.reference.formulas.signatures import Signature, signatures
from suregrad.doctor.reference.rules import Arguments, Unverifiable, rule
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes
from suregrad.doctor.reference.values import Value, rounded

_OPERATORS = """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_fused_attention_overrideable_backward
    _scaled_dot_product_attention_math_for_mps
    _flash_attention_forward _flash_attention_backward
    _efficient_attention_forward _efficient_attention_backward
    _cudnn_attention_forward _cudnn_attention_backward
"""
_SYNONYMS = {
    "attn_bias": "attn_mask",
    "bias": "attn_mask",
    "grad_out_": "grad_out",
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
}
_PER_QUERY, _PER_KEY = ("query", "grad_out", "out"), ("key", "value")
_FOR_INFERENCE = ("seqused_k", "seqlen_k", "causal_diagonal", "block_table", "alibi_slopes")
_FROM_BOTTOM_RIGHT = 2  # a `custom_mask_type`. 1 is causal from the top left, and 0 is no mask.
_PROBED_ROWS = 8
_SCORES_AT_ONCE, _MOST_SCORES = 1 << 18, 1 << 26


class _Kernel:
    """An operator and its arguments by name, which may be tensors or Values."""

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: Any) -> None:
        self.name, self.given = signature.name, signature.bind(args, kwargs)
        is_inner = not self.name.startswith("_scaled_dot_product")
        starts = self.given.get("cum_seq_q")
        self.is_packed = is_inner and starts is not None and math.prod(starts.shape) > 0
        self.heads_first = not is_inner or ("cudnn" in self.name and not self.is_packed)

    def shape(self, name: str) -> tuple[int, ...]:
        *batch, a, b, features = self.given[name].shape
        return (*batch, a, b, features) if self.heads_first else (*batch, b, a, features)

    @property
    def has_known_logsumexp(self) -> bool:
        """ROCm's has had base 2. A backend that overrides attention may save whatever it likes."""
        is_rocm = torch.version.hip is not None and "for_cpu" not in self.name
        is_packed_cudnn = self.is_packed and "cudnn" in self.name
        return not (is_rocm or is_packed_cudnn or "overrideable" in self.name)

    def can_read_logsumexp(self, shape: Sequence[int], heads: int, queries: int) -> bool:
        """It is [batch, head, position], perhaps padded, or else a pack's [head, position]."""
        if self.is_packed and len(shape) == 2:
            return tuple(shape) == (heads, queries)
        if self.is_packed:
            sequences = self.given["cum_seq_q"].shape[0] - 1
            return len(shape) == 3 and tuple(shape[:2]) == (sequences, heads) and shape[2] > 0
        is_usual = len(self.given["query"].shape) == 4 and len(shape) >= 3
        return is_usual and shape[1] == heads and math.prod(shape[2:]) >= queries


def _split(
    signature: Signature, kernel: _Kernel, results: Sequence[int], mask: Sequence[int] = ()
) -> Split:
    """`mask` is a shape. The axes along which it is broadcast are taken whole."""
    query, key, value = (kernel.shape(name) for name in ("query", *_PER_KEY))
    batch = [Axis(size) for size in np.broadcast_shapes(query[:-3], key[:-3], value[:-3])]
    heads, rows, columns = Axis(math.gcd(key[-3], value[-3])), Axis(query[-2]), Axis(key[-2])
    by_key = "backward" in kernel.name and results[0] in (1, 2)
    sides = (columns, rows) if by_key else (rows, columns)
    sampled = [*batch, heads, sides[0]]
    if not query[:-3] == key[:-3] == value[:-3]:  # their gradients are sums over the batch
        sampled = sampled[len(batch) :]
    if mask:
        sizes = ([1] * len(query) + list(mask))[-len(query) : -1]
        full = [axis for axis, size in zip([*batch, heads, rows], sizes, strict=True) if size > 1]
        sampled = [axis for axis in sampled if axis in full]

    def axes(*last: Axis | None) -> list[Axis | None]:
        return [axis if axis in sampled else None for axis in (*batch, *last)]

    def of(positions: Axis | None) -> TensorAxes:
        return axes(heads, positions, None) if kernel.heads_first else axes(positions, heads, None)

    taken = None if by_key and _needs_every_key(kernel, query[-3], query[-2]) else columns
    arguments = {**dict.fromkeys(_PER_QUERY, of(rows)), **dict.fromkeys(_PER_KEY, of(taken))}
    arguments["attn_mask"] = axes(heads, rows, taken)
    found = dict.fromkeys(results, arguments["attn_mask"] if mask else of(sides[0]))
    if "backward" not in kernel.name and "mps" not in kernel.name:
        found[1] = ()  # the logsumexp, whose layout shows only in the result
    work = attention.work(query[-3] // heads.size, key[-1], [*batch, heads, sides[0]], sides[1])
    # The work along an axis that is taken whole does not shrink with the sample.
    work = [(own, each * math.prod(x.size for x in own if x not in sampled)) for own, each in work]
    work = [([x for x in own if x in sampled], each) for own, each in work]
    positions = {"batch": batch[0] if batch else Axis(1), "heads": heads}
    positions |= {"rows": rows, "columns": columns, "all_heads": Axis(query[-3])}
    positions |= {"all_rows": Axis(rows.size), "all_columns": Axis(columns.size)}
    return Split(signature.keyed(arguments), found, work, positions)


def _needs_every_key(kernel: _Kernel, heads: int, queries: int) -> bool:
    """Whether backward's formula has to work out the logsumexp, or at least its base."""
    saved = kernel.given["logsumexp"]
    is_readable = saved is not None and kernel.can_read_logsumexp(saved.shape, heads, queries)
    return not (is_readable and kernel.has_known_logsumexp)


def _splits(signature: Signature, arguments: Arguments) -> list[Split]:
    kernel = _Kernel(signature, *arguments)
    given = kernel.given
    if given["dropout_p"]:
        raise Unverifiable("its dropout mask stays inside the kernel")
    for name in _FOR_INFERENCE:
        if given.get(name) is not None:
            raise Unverifiable(f"it has no float64 reference with {name}")
    if "backward" not in kernel.name:
        return [_split(signature, kernel, [0])]
    needed = given.get("grad_input_mask", [True, True, True, given.get("bias_requires_grad")])
    groups = [[number for number in group if needed[number]] for group in ([0], [1, 2])]
    splits = [_split(signature, kernel, group) for group in groups if group]
    if needed[3] and given["attn_mask"] is not None:
        splits.append(_split(signature, kernel, [3], given["attn_mask"].shape))
    return splits


class _Call(_Kernel):
    """A sample of a call. `given` also holds the positions that `_split` names."""

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: Any) -> None:
        super().__init__(signature, args, kwargs)
        given = self.given
        self.rows, self.columns = given["rows"], given["columns"]
        self.whole_shape = len(given["all_heads"]), len(given["all_rows"])
        self.query_starts, self.key_starts = (
            given[starts].value if self.is_packed else np.array([0, len(given[every])])
            for starts, every in (("cum_seq_q", "all_rows"), ("cum_seq_k", "all_columns"))
        )
        tensors = given.keys() & {*_PER_QUERY, *_PER_KEY}
        self.tensors = {name: self.swapped(given[name]) for name in tensors}

    def swapped(self, x: Value) -> Value:
        """From the kernel's layout to [..., head, position, feature], or back."""
        return x if self.heads_first else x.moved(lambda array: array.swapaxes(-2, -3))

    def _window(self) -> tuple[float, float, bool]:
        """How far queries see to each side of the diagonal, and if that ends at the last key."""
        given = self.given
        is_causal = given.get("is_causal") or given.get("custom_mask_type")
        sides = [given.get("window_size_left"), 0 if is_causal else given.get("window_size_right")]
        if given.get("window_size"):
            sides[0] = given["window_size"] - 1
        left, right = (math.inf if side is None or side < 0 else side for side in sides)
        is_flash = "flash" in self.name and "for_cpu" not in self.name
        return left, right, is_flash or given.get("custom_mask_type") == _FROM_BOTTOM_RIGHT

    def _sequences(self, rows: Array) -> Array:
        """A row that lies beyond the pack's end is given the last."""
        found = np.searchsorted(self.query_starts, rows, "right") - 1
        return np.minimum(found, len(self.query_starts) - 2)

    def _visible(self, rows: Array, columns: Array) -> Array | None:
        left, right, ends_meet = self._window()
        if not self.is_packed and left == right == math.inf:
            return None
        extra_keys = np.diff(self.key_starts) - np.diff(self.query_starts)
        if self.is_packed and "cudnn" in self.name and right == 0 and extra_keys.any():
            raise Unverifiable("cuDNN's versions differ on causal masks that are not square")
        sequence = self._sequences(rows)[:, None]
        first, end = self.key_starts[sequence], self.key_starts[sequence + 1]
        diagonal = first + rows[:, None] - self.query_starts[sequence]
        ahead = columns - (diagonal + extra_keys[sequence] * ends_meet)
        inside = (columns >= first) & (columns < end) & (rows[:, None] < self.query_starts[-1])
        visible: Array = inside & (ahead >= -left) & (ahead <= right)
        return visible

    def sample(self, rows: Any = slice(None), every_key: bool = False) -> attention.Sample:
        """Of some of the rows that were taken. Keys may have been taken beyond the sample's."""
        given = {**self.given, **self.tensors}
        columns = self.given["all_columns"] if every_key else self.columns
        kept = columns if given["key"].shape[-2] > len(columns) else slice(None)
        for names, index in ((_PER_QUERY, rows), (_PER_KEY, kept)):
            given.update({name: given[name][..., index, :] for name in names if name in given})
        if (mask := given.get("attn_mask")) is not None:
            mask = mask[..., rows, :] if mask.ndim > 1 and mask.shape[-2] > 1 else mask
            given["attn_mask"] = mask[..., kept] if mask.ndim and mask.shape[-1] > 1 else mask
        visible = self._visible(self.rows[rows], columns)
        # In backward, room for rounded scores would be so wide that zeros could pass.
        rounds_scores = "mps" in self.name or self.name.endswith("overrideable")
        return attention.Sample(given, self.rows[rows], columns, visible, rounds_scores)

    def places(self, saved: Value | None) -> Array | None:
        """Where the sample's rows lie in a flattened logsumexp. None if its layout is unknown."""
        if saved is None or not self.can_read_logsumexp(saved.shape, *self.whole_shape):
            return None
        shape = self.tensors["query"].shape[:-1]
        group = shape[-2] // len(self.given["heads"])
        heads = (self.given["heads"][:, None] * group + np.arange(group)).reshape(-1, 1)
        batch, rows = self.given["batch"][:, None, None], self.rows
        if self.is_packed and saved.ndim == 3:
            batch = self._sequences(rows)
            rows = np.minimum(rows - self.query_starts[batch], saved.shape[2] - 1)
        length = saved.shape[1] if saved.ndim == 2 else math.prod(saved.shape[2:])
        places: Array = (batch * self.whole_shape[0] + heads) * length + rows
        return places.reshape(shape) if places.size == math.prod(shape) else None


def _base(saved: Value, right: Value) -> float | None:
    """The factor that makes most of `saved` a natural logarithm, if it is one to base e or 2."""
    known = np.isfinite(right.errors)
    gaps = {x: np.abs(saved.value * x - right.value)[known] for x in (1.0, math.log(2))}
    best = min(gaps, key=lambda factor: np.nansum(np.fmin(gaps[factor], 1)))
    return best if 2 * np.count_nonzero(gaps[best] <= right.errors[known]) > known.sum() else None


def _forward(call: _Call, results: Sequence[Value | None]) -> dict[int, Value]:
    output, logsumexp = attention.forward(call.sample()).values()
    found = {0: call.swapped(output)}
    is_saved = call.given.get("compute_log_sumexp", "mps" not in call.name)
    saved = results[1] if is_saved else None
    if saved is None or (places := call.places(saved)) is None:
        return found
    base = 1.0 if call.has_known_logsumexp else _base(saved.reshape(-1)[places], logsumexp)
    if base is not None:
        value, error = np.zeros(math.prod(saved.shape)), np.full(math.prod(saved.shape), np.inf)
        inside = call.rows < call.query_starts[-1]
        value[places[..., inside]] = logsumexp.value[..., inside] / base
        error[places[..., inside]] = logsumexp.errors[..., inside] / base
        found[1] = Value(value, error).reshape(*saved.shape)
    return found


def _recomputed_logsumexp(call: _Call) -> Array:
    per_row = math.prod(call.tensors["out"].shape[:-2]) * len(call.given["all_columns"])
    if per_row * len(call.rows) > _MOST_SCORES:
        raise Unverifiable("it is too large to check without a logsumexp in a known form")
    step = max(_SCORES_AT_ONCE // per_row, 1)
    blocks = (slice(start, start + step) for start in range(0, len(call.rows), step))
    return np.concatenate([call.sample(x, every_key=True).plain_logsumexp() for x in blocks], -1)


def _logsumexp(call: _Call) -> Value:
    """The one that forward saved, if that can be read. Forward's formula has checked it then."""
    places = call.places(call.given["logsumexp"])
    saved: Value | None = None if places is None else call.given["logsumexp"].reshape(-1)[places]
    if saved is not None and call.has_known_logsumexp:
        return saved
    probed = slice(None, None, -max(len(call.rows) // _PROBED_ROWS, 1))
    probe = call.sample(probed, every_key=True)
    output, right = attention.forward(probe).values()
    if saved is not None and (base := _base(saved[..., probed], right)):
        return Value(saved.value * base)
    # Ring attention hands each block of keys the output and the logsumexp of all blocks.
    if (np.abs(probe.given["out"].value - output.value) > output.error).any():
        raise Unverifiable("the output that it is given is not that of its keys alone")
    error = right.errors.max(initial=0, where=np.isfinite(right.errors))
    return rounded(_recomputed_logsumexp(call), error)


def _backward(call: _Call, wanted: Collection[int]) -> dict[int, Value]:
    sample = call.sample()
    sample.given["row_logsumexp"] = _logsumexp(call)[..., None]
    if (upstream := call.given.get("grad_logsumexp")) is not None:
        if (places := call.places(upstream)) is None:
            raise Unverifiable("the gradient of its logsumexp has an unknown layout")
        sample.given["row_grad_logsumexp"] = upstream.reshape(-1)[places][..., None]
    found = attention.backward(sample, wanted)
    if 3 in found:
        return found
    # Kernels write nothing beyond a pack's end, and some nothing for a query that sees no key.
    unwritten = call.columns >= call.key_starts[-1]
    if 0 in found:
        unwritten = np.zeros(1, bool) if sample.visible is None else ~sample.visible.any(1)
    doubt = np.where(unwritten, np.inf, 0.0)[:, None]
    return {number: call.swapped(each.loosened(doubt)) for number, each in found.items()}


def _register(signature: Signature) -> None:
    is_backward = "backward" in signature.name

    def formula(*args: Any, results: Any = None, wanted: Any = (), **kwargs: Any) -> Any:
        call = _Call(signature, args, kwargs)
        return _backward(call, wanted) if is_backward else _forward(call, results)

    rule(
        f"{signature.name}.",
        functools.partial(_splits, signature),
        sees_results=not is_backward,
        knows_wanted=is_backward,
        barely_read=signature.places("logsumexp grad_logsumexp"),
        product="matmul",
        speed=8,
    )(formula)


for _signature in signatures(_OPERATORS, **_SYNONYMS):
    _register(_signature)
