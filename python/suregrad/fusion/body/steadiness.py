"""Rules out code whose formula depends on the number of tokens, or on whether gradients are on.

A probe has a few tokens and gradients. So the code is also traced on the meta device, once like
that and once with a great many tokens and no gradients. Both must do the same arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion.body.record import Unfit

# They do no arithmetic, and their arguments may be sizes.
_MOVES = frozenset("clone copy_ _to_copy _unsafe_view empty empty_like new_empty repeat".split())  # noqa: SIM905
_GROWTH_BITS = 36  # in all dimensions together, so that a size in bytes does not overflow
_MOST_OPERATIONS = 1000  # a loop over the tokens need not be followed to its end


class _Trace(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = function.overloadpacket.__name__, (args, kwargs or {})
        if not function.is_view and name not in _MOVES:
            numbers = (x for x in torch_private.leaves(given) if isinstance(x, (int, float, str)))
            self.operations.append((name, *numbers))
        if len(self.operations) > _MOST_OPERATIONS:
            raise OverflowError
        args, kwargs = torch_private.mapped(Tensor, lambda x: x.to("meta"), given)
        return function(*args, **kwargs)


def _trace(function: Any, args: Any, factor: int) -> list[Any]:
    def grown(x: Tensor) -> Tensor:
        tokens = (size * factor if size > 1 else size for size in x.shape[:-1])
        return torch.empty(*tokens, x.shape[-1], dtype=x.dtype, device="meta")

    args, trace = torch_private.mapped(Tensor, grown, args), _Trace()
    with torch.set_grad_enabled(factor == 1), trace:
        try:
            function(*args)
        except Exception as error:
            raise Unfit("it cannot be traced with any number of tokens") from error
    return trace.operations


def check_steady(function: Any, *args: Any) -> None:
    """For what `probing.run` has passed, which therefore has no effect but its result."""
    ndim = max(x.ndim for x in torch_private.leaves(args) if isinstance(x, Tensor))
    factor = 2 ** (_GROWTH_BITS // min(ndim - 1, 3))
    if _trace(function, args, 1) != _trace(function, args, factor):
        raise Unfit("what it computes depends on the number of tokens, or on the gradient mode")
