"""A chunked loss for torchtitan's trainer."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX, ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.linear import Linear

from suregrad.distributed import fsdp, vocabulary
from suregrad.losses.functional import linear_cross_entropy
from suregrad.losses.heads import Output, obstacle
from suregrad.losses.modules import sum_over_chunks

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
        Output(lm_head)  # so that FSDP keeps it gathered from the very first forward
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
        if len(weight) != min(size, vocab - start):
            raise ValueError(
                f"lm_head has {len(weight)} rows on this rank, which is not its share of a "
                f"vocabulary of {vocab}. Set global_vocab_size in the inner loss's config."
            )
        # The decoder's last norm sums the hidden states' gradient over the ranks.
        shard = vocabulary.Shard(weight, bias, start, vocab, group, sums_gradient=False)
        return vocabulary.cross_entropy(hidden, shard, labels, **options)

    def _in_chunks(self, pred: Any, labels: Any, count: Any, inputs: Any) -> tuple[Tensor, Metrics]:
        several = isinstance(pred, tuple)  # predictions for each token, which are stacked
        by_chunk: dict[int, Metrics] = {}  # backward runs each chunk again

        def loss_of(logits: Tensor, chunk: slice, leading: torch.Size) -> Tensor:
            def cut(x: Any) -> Any:
                return x.flatten(0, len(leading) - 1)[chunk] if isinstance(x, Tensor) else x

            given = (
                (logits.unbind(1), tuple(map(cut, labels))) if several else (logits, cut(labels))
            )
            loss, metrics = self.loss_fn(*given, count, **{k: cut(x) for k, x in inputs.items()})
            by_chunk.setdefault(chunk.start, {name: x.detach() for name, x in metrics.items()})
            return loss  # type: ignore[no-any-return]

        hidden = torch.stack(pred, 1) if several else pred
        loss = sum_over_chunks(
            self.lm_head, hidden, self.num_chunks, loss_of, feature_dims=2 if several else 1
        )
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
        if plain and _is_linear(head) and not Output.changes_output(head):
            loss = Output(head).around(pred, lambda hidden: self._fused(hidden, labels))
            result: tuple[Tensor, Metrics] = (loss if count is None else loss / count), {}
        else:
            result = self._in_chunks(pred, labels, count, inputs)
        if not torch.is_grad_enabled():
            for unit in fsdp.unit_at(head):
                unit.reshard()  # as the wrapper does; after validation no backward would
        return result
