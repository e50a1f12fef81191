"""Breaks a torch function into the ATen operators that it runs, without computing anything.

There are thousands of functions and few operators. `take_along_dim` is a `gather`, and `F.kl_div`
is five pointwise operators and a sum. So only operators need a rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion.calls import Call
from suregrad.fusion.graph import Placeholder


class _Operation(NamedTuple):
    call: Call  # on stand-ins
    results: Any
    grad: bool  # whether gradients were on


class _StandIn(Tensor):
    """It has the real device, so that autocast and torch's own choices are as for real tensors."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    meta: Tensor
    recorder: "Trace"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(function, args, kwargs or {})
        return next(x for x in call.tensors() if isinstance(x, _StandIn)).recorder.add(call)


def _meta_like(tensor: Tensor) -> Tensor:
    if isinstance(tensor, _StandIn):
        return tensor.meta
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Trace:
    def __init__(self, call: Call) -> None:
        """Raises whatever the call raises on stand-ins, such as for reading a value."""
        self._operations: list[_Operation] = []
        self._tensors = call.tensors()
        made = {id(x): self._stand_in(_meta_like(x), x.device) for x in self._tensors}
        self._inputs = [made[id(x)] for x in self._tensors]
        with torch_private.modes_off():
            self._results = call.run(self._inputs)
        for each in (
            *self._inputs,
            *(x for op in self._operations for x in _stand_ins(op.results)),
        ):
            vars(each).pop("recorder", None)  # it would keep the logits alive in a cycle

    def _stand_in(self, meta: Tensor, device: torch.device) -> _StandIn:
        made: _StandIn = torch_private.without_storage(_StandIn, meta, device)
        made.meta, made.recorder = meta, self
        return made

    def add(self, call: Call) -> Any:
        if (parts := torch_private.composite(call.function)) is not None:  # under inference mode
            return call._replace(function=parts).run()
        if call.writes() and not (call.args and isinstance(call.args[0], _StandIn)):
            raise NotImplementedError("it writes to a tensor that it has made")
        device = call.kwargs.get("device") or max(call.tensors(), key=Tensor.dim).device
        kwargs = {**call.kwargs, "device": "meta"} if "device" in call.kwargs else call.kwargs
        metas = call._replace(kwargs=kwargs).mapped(Tensor, _meta_like).run()
        if call.writes():
            results = call.args[0]
        else:
            results = torch_private.mapped(Tensor, lambda x: self._stand_in(x, device), metas)
        self._operations.append(_Operation(call, results, torch.is_grad_enabled()))
        return results

    def follows(self, has_rule: Callable[[Call], bool]) -> bool:
        """Whether each operator that is given about as much as the deferred logits has a rule."""
        pairs = zip(self._inputs, self._tensors, strict=True)
        large = {id(x): x.numel() for x, tensor in pairs if isinstance(tensor, Placeholder)}
        least = min(large.values())
        for call, results, _ in self._operations:
            if any(id(each) in large for each in call.tensors()):
                if not has_rule(call):
                    return False
                large.update(
                    (id(x), x.numel()) for x in _stand_ins(results) if 2 * x.numel() > least
                )
        return self._results is not NotImplemented

    def run(self, dispatch: Callable[[Call], Any]) -> Any:
        """The function's result. `dispatch` runs an operator that has deferred logits to take."""
        real = dict(zip(map(id, self._inputs), self._tensors, strict=True))
        device_type = next(x.device.type for x in self._tensors if isinstance(x, Placeholder))
        for call, results, grad in self._operations:
            call = call.mapped(_StandIn, lambda x: real[id(x)])
            deferred = any(isinstance(each, Placeholder) for each in call.tensors())
            # Autocast has made its casts already.
            with torch.set_grad_enabled(grad), torch.autocast(device_type, enabled=False):
                found = dispatch(call) if deferred else call.run()
            tensors = [each for each in torch_private.leaves(found) if isinstance(each, Tensor)]
            real.update(zip(map(id, _stand_ins(results)), tensors, strict=True))
        return torch_private.mapped(_StandIn, lambda x: real[id(x)], self._results)


def _stand_ins(results: Any) -> list[_StandIn]:
    return [each for each in torch_private.leaves(results) if isinstance(each, _StandIn)]


def traced(call: Call) -> Trace | None:
    """None if the call cannot be traced. On real tensors it then gives its result or its error."""
    try:
        return Trace(call)
    except Exception:
        return None
