"""The cross-entropy of logits that are made a chunk of tokens at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad.backends.audit import audited
from suregrad.backends.portable.rows import live_positions
from suregrad.distributed import world
from suregrad.losses import arguments, checks, chunk_loop
from suregrad.losses.chunk_loop import Chunk
from suregrad.losses.chunked_head import ChunkedHead, rows_of_tokens
from suregrad.losses.functional import score_logits
from suregrad.losses.labels import ANY_VOCAB, CheckedLabels, LabelScan, LargestLabel, ordered_sum

# A chunk's logits, their gradient, and two temporaries of the head's, in float32.
BYTES_PER_LOGIT = 16
# A chunk's copy of its class probabilities, and their gradient.
_BYTES_PER_PROBABILITY = 8

# Takes the flat positions of some live tokens, and gives their logits, [positions, vocab].
LogitsOf = Callable[[Tensor, Chunk], Tensor]


@audited
def _rows_to_score(tokens: CheckedLabels) -> tuple[Tensor, Tensor]:
    """The flat positions of the tokens that get a loss, and of the rows that the head is given."""
    if tokens.live is not None:
        positions = live_positions(tokens.labels, tokens.live)
        return positions, positions
    # In a CUDA graph no token can be dropped. An ignored row may hold NaN, so a live one stands in.
    positions, live = (
        torch.arange(len(tokens.labels), device=tokens.labels.device),
        tokens.labels >= 0,
    )
    if len(positions) == 0:
        return positions, positions
    return positions, torch.where(live, positions, (positions * live).amax())


@audited
def _picked(values: Tensor, positions: Tensor) -> Tensor:
    return values[positions]


@audited
def _weighted(losses: Tensor, factor: Tensor, summed: bool) -> Tensor:
    return ordered_sum(losses * factor) if summed else losses * factor


@audited
def _spread(losses: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
    return losses.new_zeros(shape.numel()).index_copy(0, positions, losses).view(shape)


class _Scoring:
    """The checked arguments of one loss. `vocab` is None if only the first logits will show it."""

    @audited
    def __init__(
        self, like: Tensor, vocab: int | None, target: Tensor, options: dict[str, Any]
    ) -> None:
        weight, self.reduction = options.pop("weight", None), options.pop("reduction", "mean")
        ignore_index, self.divisor = options.pop("ignore_index", -100), options.pop("divisor", None)
        classes, ignored, self.probabilities = weight, checks.ignore_index(ignore_index), None
        if target.is_floating_point():
            checks.check_no_ignore_index(ignore_index)
            self.probabilities, classes, ignored = torch.atleast_2d(target), None, -1
            target = target.new_zeros(target.shape[:-1], dtype=torch.int64)
        if vocab is None and isinstance(weight, Tensor) and weight.ndim == 1:
            vocab = len(weight)
        token_weight, limit = options.pop("token_weight", None), vocab or ANY_VOCAB
        weighting = arguments.weighting(
            like, limit, target, self.reduction, classes, token_weight, self.divisor
        )
        self.shift = checks.shift(options.pop("shift", 0), target)
        like_hidden = like.new_empty(()).expand(*target.shape, 1)
        self.token_scale, self.scale = checks.scales(options.pop("logit_scale", 1.0), like_hidden)
        scan = LabelScan(target, limit, ignored, self.shift, weighting)
        scan.check_scale("logit_scale", self.token_scale)
        asks = {"largest": scan.labels.max()} if vocab is None and target.numel() else None
        self.tokens, found = scan.read(asks)
        self.target, self.ignored, self.largest = target, ignored, found.get("largest", -1)
        self.positions, self.rows = _rows_to_score(self.tokens)
        self.options = {**options, "weight": weight, "reduction": "none", "ignore_index": -1}

    def check_vocab(self, vocab: int) -> None:
        LargestLabel.check(self.divisor, vocab)
        if self.largest >= vocab:
            raise LabelScan(self.target, vocab, self.ignored, self.shift).bad_label()
        if self.probabilities is not None and self.probabilities.shape[-1] != vocab:
            raise TypeError(
                f"target is floating and has {self.probabilities.shape[-1]} values for each token, "
                f"but the head gives {vocab} logits. Pass integer labels, or class probabilities "
                "in the logits' shape."
            )

    def bytes_for_probabilities(self, vocab: int) -> int:
        return 0 if self.probabilities is None else _BYTES_PER_PROBABILITY * vocab

    def run(
        self,
        logits_of: LogitsOf,
        slices: list[slice],
        inputs: Sequence[Tensor],
        owners: Sequence[Any] = (),
    ) -> Tensor:
        summed, token_scale = self.reduction != "none", self.token_scale

        def score(chunk: Chunk) -> tuple[Tensor]:
            scored, rows = self.positions[chunk.tokens], self.rows[chunk.tokens]
            logits, own = logits_of(rows, chunk), _picked(self.tokens.labels, scored)
            if (given := self.probabilities) is not None:
                own = rows_of_tokens(chunk, given, given.ndim - 1, rows, self.shift)
            losses = score_logits(
                logits,
                own,
                live=None if self.tokens.live is None else len(own),
                logit_scale=self.scale if token_scale is None else _picked(token_scale, rows),
                **self.options,
            )
            return (_weighted(losses, _picked(self.tokens.factor, scored), summed),)

        read = [*inputs, self.probabilities, self.options["weight"], token_scale]
        (losses,) = chunk_loop.run(score, slices, read, summed=summed, owners=owners)
        return losses if summed else _spread(losses, self.positions, self.target.shape)


def cross_entropy_by_chunks(
    logits_of: LogitsOf,
    inputs: Sequence[Tensor],
    vocab: int,
    target: Tensor,
    *,
    bytes_per_token: int | None = None,
    memory_budget: int | None = None,
    **options: Any,
) -> Tensor:
    """`logits_of` reads `inputs` through its chunk. The options are `linear_cross_entropy`'s."""
    scoring = _Scoring(inputs[0], vocab, target, options)
    size = (bytes_per_token or BYTES_PER_LOGIT * vocab) + scoring.bytes_for_probabilities(vocab)
    slices = chunk_loop.chunks_within(memory_budget, len(scoring.rows), size, target.device)
    return scoring.run(logits_of, slices, inputs)


def cross_entropy_of_head(
    head: ChunkedHead, target: Tensor, *, memory_budget: int | None = None, **options: Any
) -> Tensor:
    """For a user's head, whose vocabulary and need for memory only its first chunk shows.

    That chunk's size is a cautious guess. The rest are then cut to fit what it showed.
    """
    scoring = _Scoring(head.rows, None, target, options)
    budget, tokens = chunk_loop.budget_on(target.device, memory_budget), len(scoring.rows)

    def cut(start: int, bytes_per_token: int) -> list[slice]:
        most = max(budget // max(bytes_per_token, 1), 1)
        return chunk_loop.even_slices(start, tokens, -(-(tokens - start) // most))

    guess = head.likely_vocab()
    slices = cut(0, 2 * BYTES_PER_LOGIT * guess + scoring.bytes_for_probabilities(guess))
    is_first = True

    def logits_of(rows: Tensor, chunk: Chunk) -> Tensor:
        nonlocal is_first
        logits = _checked_logits(head(rows, chunk), len(rows))
        if is_first:
            is_first, vocab = False, logits.shape[1]
            scoring.check_vocab(vocab)
            chunk_loop.chunks_within(budget, 1, BYTES_PER_LOGIT * vocab, target.device)  # may raise
            # What the head made, and two more rows of float32 for the loss and its gradient.
            size = max(head.bytes_per_token + BYTES_PER_LOGIT * vocab // 2, BYTES_PER_LOGIT * vocab)
            if len(slices) > 1:
                slices[1:] = cut(slices[0].stop, size + scoring.bytes_for_probabilities(vocab))
        return logits

    return scoring.run(logits_of, slices, head.inputs, head.owners)


def check_not_tensor_parallel(*tensors: Any) -> None:
    if any(map(world.is_dtensor, tensors)):
        raise ValueError(
            "Under tensor parallelism, LinearCrossEntropyLoss takes only a plain linear head. Use "
            "ChunkedLoss, and have the head's output gathered with output_layouts=Replicate()."
        )


def _checked_logits(logits: Any, tokens: int) -> Tensor:
    check_not_tensor_parallel(logits)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != tokens:
        raise TypeError("The head must turn [tokens, D] into a tensor of [tokens, vocabulary].")
    return logits
