"""The ranks that share a vocabulary must all get through a call's checks, and make the same call.

One all-reduce of a fixed size settles both, so it matches up whatever each rank was given. It
carries a flag for failure, and 64-bit digests of the labels, the weights and the options.
"""

import contextlib
import hashlib
from typing import Any

import torch
from torch import Tensor

from suregrad.backends import devices
from suregrad.distributed import world
from suregrad.losses.labels import CheckedLabels, LabelScan

_DIFFERENCES = {
    "labels": "Give each the whole target, and pass sequence-parallel hidden states as a DTensor.",
    "weights": "Give each the same token_weight, weight and logit_scale, bit for bit.",
    "options": (
        "Give each the same options, and hidden states of the same width, dtype and requires_grad."
    ),
}


def _folded(bits: Tensor, places: int) -> Tensor:
    """The bits, xor themselves shifted right as an unsigned number."""
    return bits ^ ((bits >> places) & ((1 << (64 - places)) - 1))


def _digest(values: Tensor) -> Tensor:
    """A 0-d hash of flat 32-bit integers and their order.

    Each value is scrambled together with its position, by SplitMix64's finalizer. So, unlike in a
    weighted sum, two changes cancel only by a chance of one in 2^64.
    """
    places = torch.arange(1, len(values) + 1, device=values.device)
    bits = (places << 32) + values
    bits = _folded(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = _folded(bits, 27) * (0x94D049BB133111EB - 2**64)
    return _folded(bits, 31).sum()


class Agreement(world.Vote):
    """A vote that also fails if the ranks were given different calls."""

    def __init__(self, group: Any, device: torch.device) -> None:
        super().__init__(world.groups_of(group))
        self._is_captured = devices.is_capturing(device)
        if self._is_captured:
            self.device = device
        self._digests = torch.zeros(len(_DIFFERENCES), dtype=torch.int64, device=self.device)

    def reached(self) -> contextlib.AbstractContextManager[None]:
        """As `world.raising_together`. The body may call `checked_labels` once."""
        return contextlib.nullcontext() if self._is_captured else world.voting(self)

    def checked_labels(
        self, scan: LabelScan, weights: list[Tensor | None], options: tuple[Any, ...]
    ) -> CheckedLabels:
        """Reads the labels, and notes what must be the same on every rank.

        In a CUDA graph, a bad label or a difference makes every rank's factors NaN.
        """
        floats = torch.cat([x.detach().float() for x in (scan.factor, *weights) if x is not None])
        hashed = hashlib.blake2b(repr(options).encode(), digest_size=7).digest()
        digests = {
            "labels": _digest(scan.labels),
            "weights": _digest(floats.view(torch.int32)),
            "options": scan.labels.new_full((), int.from_bytes(hashed, "little")),
        }
        if self.device != scan.labels.device:  # they come to the host in the labels' transfer
            tokens, found = scan.read(digests)
            self._digests = torch.tensor([found[name] for name in digests], device=self.device)
            return tokens
        self._digests = torch.stack(list(digests.values()))
        if self._is_captured:
            return scan.unread(self.cast(scan.is_faulty()) != 0)
        return scan.read()[0]

    def cast(self, failed: Tensor) -> Tensor:
        # The largest complement is the complement of the smallest.
        own = [failed.to(self.device, torch.int64).view(1), self._digests, ~self._digests]
        most = self._largest(torch.cat(own))
        self._failed, (largest, complement) = most[0], most[1:].chunk(2)
        self._differ = largest != ~complement
        self._answer = self._failed | self._differ.any()
        return self._answer

    def _error_for_all(self, own: Exception | None) -> Exception:
        if self._failed:
            return super()._error_for_all(own)
        what = list(_DIFFERENCES)[self._differ.tolist().index(True)]
        return ValueError(
            f"The ranks that share the vocabulary have different {what}. {_DIFFERENCES[what]}"
        )
