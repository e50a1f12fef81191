"""Makes a user's head or loss read its weights through a `Chunk`, with no change to its code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from suregrad._core import torch_private
from suregrad.losses import usage
from suregrad.losses.chunk_reads import Chunk
from suregrad.losses.chunk_sums import is_dense

_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_TRANSPOSES = (torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_HOOKS = (Tensor.register_hook, Tensor.retain_grad)


def _transposes(function: Any, args: Sequence[Any]) -> bool:
    if function in (torch.transpose, Tensor.transpose) and len(args) == 3:
        return all(type(x) is int for x in args[1:]) and {args[1] % 2, args[2] % 2} == {0, 1}
    return function in _TRANSPOSES


def _is_attribute(function: Any) -> bool:
    """Such as `grad` or `is_leaf`, which are the tensor's own and not its stand-in's."""
    name = getattr(function, "__name__", None)
    return name in ("__get__", "__set__") and function not in _TRANSPOSES


class _StandIn(NamedTuple):
    tensor: Tensor  # what the user's code holds
    weight: Tensor  # the shared tensor that it stands for
    transposed: bool


class ThroughChunk(TorchFunctionMode):
    """Sends products with a weight to `Chunk.linear`, and other uses of one to `Chunk.whole`.

    A trained tensor from outside the chunk that is not yet among the loop's inputs, such as one in
    a closure, becomes one. What this mode cannot see, as in a custom Function, `chunk_loop` finds
    in the graph.

    Attributes:
        bytes_made: The size of all new tensors that have a row for each of the chunk's tokens.
    """

    def __init__(self, chunk: Chunk, tokens: int) -> None:
        super().__init__()
        self.chunk, self.bytes_made, self._tokens = chunk, 0, tokens
        self._checkpoints = torch_private.checkpoint_depth()
        self._stand_ins: dict[int, _StandIn] = {}  # by the id of its tensor
        self._own_leaves: dict[int, Tensor] = {}  # those that the chunk itself has made

    def stand_in(self, tensor: Tensor) -> Tensor:
        stand_in = self.chunk.whole(tensor) if torch.is_grad_enabled() else tensor
        self._stand_ins[id(stand_in)] = _StandIn(stand_in, tensor, transposed=False)
        return stand_in

    def _is_shared(self, tensor: Tensor) -> bool:
        """Whether a tensor that needs a gradient gets it through the chunk."""
        return id(tensor) not in self._own_leaves and self.chunk.adopt(tensor)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if not isinstance(value, Tensor) or id(value) in self._stand_ins or not is_dense(value):
            return value
        return self.stand_in(value) if value.requires_grad and self._is_shared(value) else value

    def _behind(self, tensor: Any) -> _StandIn | None:
        """None if the gradient has to go through `tensor`, as for a weight that the chunk made."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if not isinstance(tensor, Tensor) or not is_dense(tensor):
            return None
        is_trained = tensor.requires_grad and torch.is_grad_enabled()
        return None if is_trained else _StandIn(tensor, tensor, transposed=False)

    def linear(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        *,
        transposed: bool = False,
        cast: bool = False,
    ) -> Tensor | None:
        """F.linear by `Chunk.try_linear`, which explains the options. None if it cannot be."""
        if (matrix := self._behind(weight)) is None or not isinstance(input, Tensor):
            return None
        usage.note_part(matrix.weight)
        if bias is not None:
            if (offset := self._behind(bias)) is None or offset.transposed:
                return None
            bias = offset.weight
        # A checkpoint inside the head runs again without this mode, and must save the same tensors.
        if torch_private.checkpoint_depth() != self._checkpoints:
            return None
        transposed = transposed != matrix.transposed
        return self.chunk.try_linear(input, matrix.weight, bias, transposed, cast)

    def _product(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if function is F.linear and kwargs.keys() <= {"input", "weight", "bias"}:
            return self.linear(*args, **kwargs)
        if function in _PRODUCTS and len(args) == 2 and not kwargs:
            return self.linear(*args, transposed=True)
        if function is torch.addmm and len(args) == 3 and not kwargs:
            return self.linear(args[1], args[2], args[0], transposed=True)
        return None

    def _note(self, function: Any, args: Sequence[Any], result: Any) -> None:
        """Keeps track of hooks, new leaves, transposed weights and memory."""
        if function in _HOOKS:
            self.chunk.waits_for_upstream = True
        if not isinstance(result, Tensor) or not is_dense(result):
            return
        if result.requires_grad and result.grad_fn is None:
            self._own_leaves[id(result)] = result
        first = args[0] if args and isinstance(args[0], Tensor) and is_dense(args[0]) else None
        source = self._stand_ins.get(id(first))
        if source and result.ndim == 2 and result.requires_grad and _transposes(function, args):
            self._stand_ins[id(result)] = _StandIn(result, source.weight, not source.transposed)
        is_new = first is None or not torch_private.shares_memory(first, result)
        if is_new and result.ndim > 1 and len(result) == self._tokens:
            self.bytes_made += result.numel() * max(result.element_size(), 4)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch_private.is_transformed():
            return function(*args, **kwargs)
        if torch.is_grad_enabled() and not _is_attribute(function):
            args, kwargs = self._replaced(args), {k: self._replaced(x) for k, x in kwargs.items()}
        result = self._product(function, args, kwargs)
        result = function(*args, **kwargs) if result is None else result
        self._note(function, args, result)
        return result
