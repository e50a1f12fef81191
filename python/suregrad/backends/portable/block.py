"""A block of tokens, and where its tiles come from and their gradients go."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from suregrad.backends.portable.gradients import TokenGradients
from suregrad.backends.portable.softmax import Activation, RunningStats
from suregrad.backends.portable.tiles import GradientTile


@dataclass(eq=False)
class Block:
    """The tokens that one matrix product takes, and what is summed for them over the tiles."""

    part: slice  # of the computed tokens
    labels: Tensor  # [tokens], with 0 for an ignored token
    ignored: Tensor | None  # [tokens, 1], if ignored tokens could not be dropped
    activation: Activation
    hidden: Tensor = field(init=False)  # [tokens, D]
    gradients: TokenGradients = field(init=False)
    # [tokens, D]: the sum of the tiles times the head, not yet times gradients.input_factor
    input_sums: Tensor | None = None
    # [tokens, 1]: the sums of the rows of those tiles, before and after rounding
    exact: Tensor | float = 0.0
    rounded: Tensor | float = 0.0

    def __len__(self) -> int:
        return len(self.labels)

    def masked(self, values: Tensor, fill: float = 0) -> Tensor:
        """`values` has a row for each token. An ignored token's may hold anything, even NaN."""
        return values if self.ignored is None else values.masked_fill(self.ignored, fill)


class Source(Protocol):
    """A linear head, or logits that were given."""

    def start_block(self, block: Block) -> None: ...

    def start_entries(self, entries: slice) -> Tensor | None:
        """Begins the tiles of these entries of the vocabulary, and returns their bias."""

    def tile_values(self, block: Block, out: Tensor | None) -> Tensor:
        """The products of the block and the entries, in `out` if there is one."""

    def label_product(self, block: Block, running: RunningStats) -> Tensor: ...

    def gradient_place(self, block: Block) -> Tensor | None:
        """Where the tile's gradient can be written directly, if anywhere."""

    def propagate(self, block: Block, tile: GradientTile) -> None:
        """Takes the gradient of the block's tile."""

    def finish_entries(self) -> None: ...

    def finish_block(self, block: Block) -> None: ...
