"""The statistics and gradients of soft targets in float64, a block of whole rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import own_large as large
from suregrad.doctor.reference.formulas.own_tokens import LiveTokens, as_rounded, largest
from suregrad.doctor.reference.values import precision
from suregrad.losses.soft.float64 import Float64Rows, Float64Target
from suregrad.losses.soft.signatures import teacher_of


def flat(head: Any, target: Any) -> tuple[Any, Any]:
    """With one dimension for the tokens."""

    def rows(x: Any) -> Any:
        return None if x is None else x.reshape(-1, x.shape[-1])

    per_token = {name: rows(getattr(target, name)) for name in ("probabilities", "teacher_input")}
    return large.flat_head(head), target._replace(**per_token)


def of_tokens(head: Any, target: Any, at: Array, entries: Array | None = None) -> tuple[Any, Any]:
    """A flat head and target for these tokens alone. A head of some `entries` names them."""
    per_token = "teacher_input", "teacher_token_scale"
    changes = {name: large.taken(getattr(target, name), at) for name in per_token}
    changes["probabilities"] = large.taken(
        target.probabilities, at if entries is None else np.ix_(at, entries)
    )
    for name in () if entries is None else ("teacher_weight", "teacher_bias"):
        changes[name] = large.taken(getattr(target, name), entries)
    return large.of_tokens(head, at), target._replace(**changes)


def weighted_targets(given: Array, tokens: LiveTokens, target: Any, vocab: int) -> Array:
    smoothed = (1 - target.label_smoothing) * given + target.label_smoothing / vocab
    weighted: Array = smoothed * tokens.class_weight
    return weighted


def _logits(head: Any) -> tuple[LiveTokens, Array, Array]:
    tokens = LiveTokens(head, np.zeros(head.input.shape[0], np.int64))
    tiles = [(z, np.broadcast_to(slope, z.shape)) for _, _, z, slope in tokens.tiles()]
    return tokens, np.hstack([z for z, _ in tiles]), np.hstack([slope for _, slope in tiles])


class Block:
    """Some tokens, all live. If the head has only some entries, their `normalisers` are given."""

    def __init__(
        self, head: Any, target: Any, ids: Array | None, vocab: int, normalisers: Any = (None, None)
    ) -> None:
        self.tokens, self.z, self.slope = _logits(head)
        exact = Float64Target(kind=target.kind, beta=target.beta, z_loss=target.z_loss)
        if ids is not None:
            exact = exact._replace(ids=ids)
        elif target.top_k:
            exact = exact._replace(ids=np.argsort(-self.z, 1)[:, : target.top_k])
        elif (teacher := teacher_of(head, target)) is not None:
            exact = exact._replace(teacher=_logits(teacher)[1])
        else:
            weighted = weighted_targets(target.probabilities.value, self.tokens, target, vocab)
            exact = exact._replace(probabilities=weighted)
        self.rows = Float64Rows(self.z, exact, *normalisers)


def blocks(
    head: Any, target: Any, positions: Array, ids: Array | None
) -> Iterator[tuple[slice, Block]]:
    """Each part of the `positions` of a flat head, and its block."""
    for part in large.token_blocks(len(positions), head.vocab):
        at = positions[part]
        yield part, Block(*of_tokens(head, target, at), large.taken(ids, at), head.vocab)


class Gradients:
    """Sums the blocks' gradients of the input, the weight, the bias and the probabilities.

    The first and the last have a row for each of `count` tokens.
    """

    def __init__(self, head: Any, target: Any, count: int, needs: Sequence[bool]) -> None:
        self._target, hidden = target, head.input.shape[-1]
        shapes = (count, hidden), (head.vocab, hidden), (head.vocab,), (count, head.vocab)
        self._sums = [
            np.zeros(shape, np.float32) if needed else None
            for shape, needed in zip(shapes, needs, strict=True)
        ]
        self._term = 0.0

    def add(self, rows: Array | slice, block: Block, given: Sequence[Any]) -> None:
        """`given` holds the coefficients of the block's tokens, or None."""
        tokens, head = block.tokens, block.tokens.head
        own: Any = [0 if x is None else x for x in given]
        of_z = block.rows.gradient(*own) * block.slope
        # A divergence's gradient is a difference, whose error is that of the probabilities.
        size = max(np.abs(x).max(initial=0) for x in own) * np.abs(block.slope).max()
        of_input, of_weight, of_bias, of_target = self._sums
        of_rows: Any = of_z
        if head.linear_weight is not None:
            of_rows, operand = 0.0, max(largest(tokens.hidden), 1)
            for entries in large.token_blocks(head.vocab, head.input.shape[-1]):
                weight = as_rounded(head.linear_weight[entries], head.round_to)
                of_rows, operand = (
                    of_rows + of_z[:, entries] @ weight,
                    max(operand, largest(weight)),
                )
                if of_weight is not None:
                    of_weight[entries] += of_z[:, entries].T @ tokens.hidden
            size *= operand
        self._term = max(self._term, size)
        if of_input is not None:
            of_input[rows] = of_rows
        if of_bias is not None:
            of_bias += of_z.sum(0)
        if of_target is not None:
            share = (self._target.label_smoothing - 1) * np.reshape(own[0], (-1, 1))
            of_target[rows] = share * tokens.class_weight * block.rows.log_p

    def values(self, tokens: LiveTokens) -> list[Any]:
        term = self._term * precision().wide / precision().unit
        return [None if x is None else tokens.with_tolerance(x, term) for x in self._sums]
