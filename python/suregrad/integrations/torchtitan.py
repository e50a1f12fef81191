"""A chunked loss for torchtitan's trainer."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX, ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.linear import Linear

from suregrad.distributed import fsdp, world
from suregrad.losses import checks, vocab_parallel
from suregrad.losses.chunk_loop import Chunk
from suregrad.losses.chunked_head import ChunkedHead, checked_sum
from suregrad.losses.functional import linear_cross_entropy
from suregrad.losses.heads import OutputModule, obstacle

__all__ = ["ChunkedLoss"]

Metrics = dict[str, Tensor]


def _is_linear(head: Any) -> bool:
    if not isinstance(head, Linear):
        return obstacle(head) is None
    own = all(getattr(type(head), name) is getattr(Linear, name) for name in ("forward", "_linear"))
    wrapper = getattr(vars(head).get("forward"), "__name__", "forward_with_redistribution")
    return own and head.num_linears == 1 and wrapper == "forward_with_redistribution"


class ChunkedLoss(ChunkedLossWrapper):  # type: ignore[misc]
    """In the place of `ChunkedLossWrapper`: set ``loss=ChunkedLoss.Config()`` in a trainer config.

    Cross-entropy over a linear head is fused. Any other loss or head runs chunk by chunk. The
    token count need not divide by `num_chunks`, and no gradient is written before backward.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):  # type: ignore[misc]
        pass

    def set_lm_head(self, lm_head: nn.Module) -> None:
        super().set_lm_head(lm_head)
        OutputModule(lm_head)  # so that FSDP keeps it gathered from the very first forward
        for module in lm_head.modules():
            if isinstance(module, Linear):
                module.inplace_wgrad_accum = False  # chunks are summed in float32 instead

    def _fused(self, hidden: Tensor, labels: Tensor) -> Tensor:
        weight, bias, group = self.lm_head.weight, self.lm_head.bias, spmd_mesh_group("tp")
        options: dict[str, Any] = {"reduction": "sum", "ignore_index": IGNORE_INDEX}
        if group is None:
            return linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)
        vocab = self.loss_fn.global_vocab_size or self.lm_head.out_features
        size = -(-vocab // group.size())
        start = size * group.rank()
        with world.raising_together(group):
            checks.check_target_of(hidden, labels)
            if len(weight) != min(size, vocab - start):
                raise ValueError(
                    f"lm_head has {len(weight)} rows on this rank, which is not its share of a "
                    f"vocabulary of {vocab}. Set global_vocab_size in the inner loss's config."
                )
        # The decoder's last norm sums the hidden states' gradient over the ranks.
        shard = vocab_parallel.Shard(weight, bias, start, vocab, group, sums_gradient=False)
        return vocab_parallel.cross_entropy(hidden, shard, labels, **options)

    def _in_chunks(self, pred: Any, labels: Any, count: Any, inputs: Any) -> tuple[Tensor, Metrics]:
        several = isinstance(pred, tuple)  # predictions for each token, which are stacked
        hidden, feature_dims = (torch.stack(pred, 1), 2) if several else (pred, 1)
        by_chunk: dict[int, Metrics] = {}  # backward may run a chunk again
        output = OutputModule(self.lm_head)

        def compute(hidden: Tensor) -> Tensor:
            head = ChunkedHead(output, hidden, feature_dims)
            with world.raising_together(spmd_mesh_group("tp") or []):
                targets = [head.reader("labels", x) for x in (labels if several else [labels])]
                readers = {k: head.reader(k, x) for k, x in inputs.items() if isinstance(x, Tensor)}

            def loss_of(logits: Tensor, chunk: Chunk) -> Tensor:
                own = tuple(read(chunk) for read in targets)
                given = (logits.unbind(1), own) if several else (logits, own[0])
                others = inputs | {name: read(chunk) for name, read in readers.items()}
                loss, metrics = self.loss_fn(*given, count, **others)
                by_chunk.setdefault(chunk.tokens.start, {k: x.detach() for k, x in metrics.items()})
                return checked_sum(loss)

            return head.summed_loss(loss_of, self.num_chunks, self.loss_fn)

        loss = output.around(hidden, compute)
        total: Metrics = {}
        for metrics in by_chunk.values():
            total = self._combine_chunk_metrics(total, metrics)
        return loss, total

    def __call__(
        self, pred: Any, labels: Any, global_loss_token_counts: Tensor | None = None, **inputs: Any
    ) -> tuple[Tensor, Metrics]:
        head, count = self.lm_head, global_loss_token_counts
        if head is None:
            raise RuntimeError("Call set_lm_head() before the loss.")
        if spmd_types.is_type_checking():
            raise RuntimeError("suregrad's ChunkedLoss does not support debug.spmd_typechecking.")
        plain = type(self.loss_fn) is CrossEntropyLoss and isinstance(pred, Tensor)
        if plain and _is_linear(head) and not OutputModule.changes_output(head):
            loss = OutputModule(head).around(pred, lambda hidden: self._fused(hidden, labels))
            result: tuple[Tensor, Metrics] = (loss if count is None else loss / count), {}
        else:
            result = self._in_chunks(pred, labels, count, inputs)
        if not torch.is_grad_enabled():
            for unit in fsdp.unit_at(head):
                unit.reshard()  # as the wrapper does; after validation no backward would
        return result
