"""Calls a user's head on one chunk of tokens at a time."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.backends.audit import audited
from suregrad.distributed import world
from suregrad.losses import chunk_loop, peft_heads, quantised
from suregrad.losses.chunk_loop import Chunk
from suregrad.losses.chunk_mode import ThroughChunk
from suregrad.losses.chunk_sums import is_dense
from suregrad.losses.heads import OutputModule

_LARGE_VOCAB = 1 << 18  # the guess for a head that shows no weights


@audited
def rows_of_tokens(
    chunk: Chunk, tensor: Tensor, leading: int, positions: Tensor | slice, shift: int = 0
) -> Tensor:
    """Indexes the first `leading` dimensions as one. Flattening them might copy the tensor."""
    if isinstance(positions, slice):
        positions = torch.arange(positions.start, positions.stop, device=tensor.device)
    positions = positions + shift if shift else positions
    places: list[Tensor] = []
    for size in reversed(tensor.shape[:leading]):
        places.insert(0, positions % max(size, 1))
        positions = positions // max(size, 1)
    return chunk.rows(tensor, places[0] if leading == 1 else tuple(places))


@audited
def checked_sum(loss: Any) -> Tensor:
    """What a user's loss gave for one chunk, in at least float32."""
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ValueError('loss_fn must return one number, a sum: use reduction="sum".')
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


@audited
def _flat_tokens(hidden: Tensor, feature_dims: int) -> Tensor:
    if hidden.ndim == 0:
        raise TypeError("hidden must be a tensor of shape [..., D].")
    if world.is_dtensor(hidden):
        from torch.distributed.tensor import Replicate

        sharded: Any = hidden
        hidden = sharded.redistribute(placements=[Replicate()] * sharded.device_mesh.ndim)
    return hidden.reshape(hidden.shape[:-feature_dims].numel(), *hidden.shape[-feature_dims:])


class ChunkedHead:
    """A head and its hidden states, for one call of a loss. Make it within `OutputModule.around`.

    Attributes:
        rows: The hidden states, [tokens, ...].
        inputs: For `chunk_loop.run`: the hidden states, the head's weights and the targets.
        owners: For `chunk_loop.run`: the objects that hold the head's state.
        meshes: Those over which tensor parallelism has split the head.
        bytes_per_token: What the head allocated for each token of the latest chunk.
    """

    def __init__(self, output: OutputModule, hidden: Tensor, feature_dims: int = 1) -> None:
        self._output, self._modules = output, list(output.parts.modules())
        self._parameters = dict(output.parts.named_parameters())
        # Weight normalisation and its like compute a weight, which is done once for all chunks.
        self._computed: dict[nn.Module, Tensor] = {
            module: module()
            for module in self._modules
            if isinstance(module, parametrize.ParametrizationList)
        }
        self._dora_norms: dict[nn.Module, Tensor] = {}
        self._has_backward_hooks = any(map(torch_private.has_backward_hooks, self._modules))
        self.rows, self.bytes_per_token = _flat_tokens(hidden, feature_dims), 0
        self._leading = hidden.shape[:-feature_dims]
        weights: list[Any] = list(self._parameters.values())
        self.meshes = [x.device_mesh for x in weights if world.is_dtensor(x)]
        self.inputs = [self.rows, *self._parameters.values(), *self._computed.values()]
        self.owners = [output.head, *self._modules]

    def likely_vocab(self) -> int:
        """A guess that needs no call of the head, which might count it or learn from it."""
        sizes = [getattr(x, "out_features", None) for x in self._modules]
        # A quantised weight may be packed into one column.
        weights = *self._parameters.values(), *self._computed.values()
        sizes += [max(x.shape) for x in weights if x.ndim == 2 and min(x.shape) > 1]
        return max((x for x in sizes if isinstance(x, int)), default=_LARGE_VOCAB)

    def reader(self, name: str, target: Any) -> Callable[[Chunk], Tensor]:
        """Checks a tensor that has values for each token. The result reads one chunk's."""
        leading = self._leading
        if not isinstance(target, Tensor):
            raise TypeError(f"{name} is a {type(target).__name__}, but must be a tensor.")
        if target.shape[: len(leading)] != leading:
            raise ValueError(
                f"{name} has shape {tuple(target.shape)}, but must start with hidden's leading "
                f"dimensions, {tuple(leading)}."
            )
        if is_dense(target):
            self.inputs.append(target)
        if not is_dense(target) or not leading:  # such as a teacher's deferred logits
            flat = target.reshape(leading.numel(), *target.shape[len(leading) :])
            return lambda chunk: flat[chunk.tokens]
        return lambda chunk: rows_of_tokens(chunk, target, len(leading), chunk.tokens)

    def __call__(self, positions: Tensor | slice, chunk: Chunk) -> Any:
        hidden = chunk.rows(self.rows, positions)
        mode = ThroughChunk(chunk, len(hidden))
        chunk.waits_for_upstream |= self._has_backward_hooks
        # Stand-ins, because a custom Function takes its arguments unseen by the mode.
        given = {name: mode.stand_in(x) for name, x in self._parameters.items()}
        given = {name: x for name, x in given.items() if x is not self._parameters[name]}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._output.hooks_of_a_chunk())
            stack.enter_context(torch_private.reading_swapped_parameters())
            for computer, weight in self._computed.items():
                stand_in = mode.stand_in(weight)
                stack.enter_context(patched(computer, "forward", lambda x=stand_in: x))
            stack.enter_context(
                peft_heads.without_weight_copies(self._modules, mode, self._dora_norms)
            )
            weights = *self._parameters.values(), *self._output.parts.buffers()
            stack.enter_context(quantised.dequantising_in_tiles(weights))
            result = torch.func.functional_call(self._output.parts, given, (hidden, mode))
        self.bytes_per_token = mode.bytes_made // max(len(hidden), 1)
        return result

    def summed_loss(
        self, loss_of: Callable[[Any, Chunk], Tensor], count: int, loss_fn: Any
    ) -> Tensor:
        """The sum of `loss_of(output, chunk)` over `count` chunks, in at least float32.

        `loss_of` calls the user's `loss_fn`, which may have state.
        """

        def score(chunk: Chunk) -> tuple[Tensor]:
            output = self(chunk.tokens, chunk)
            loss = loss_of(output, chunk)
            if torch.is_grad_enabled() and not loss.requires_grad:
                loss = _connected(loss, output)
            return (loss,)

        slices = chunk_loop.even_slices(0, len(self.rows), count)
        scorers = loss_fn.modules() if isinstance(loss_fn, nn.Module) else [loss_fn]
        owners = [*self.owners, *scorers]
        with world.voting_last():
            return chunk_loop.run(score, slices, self.inputs, summed=True, owners=owners)[0]


def _connected(loss: Tensor, output: Any) -> Tensor:
    """Gives zero gradients to a constant 0, as a loss returns where no token counts.

    Without them this rank would skip the collectives of backward.
    """
    trained = [x for x in torch_private.leaves(output) if getattr(x, "requires_grad", False)]
    if not trained or loss != 0:
        return loss
    return sum((x.reshape(-1)[:0].sum() for x in trained), loss)
