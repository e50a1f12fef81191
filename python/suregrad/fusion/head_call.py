"""One call of a fused linear layer, kept so that its output can be computed later.

By then the weights may have been updated, frozen or resharded, and autocast may have ended. The
logits must still be those that the call would have given, or else reading them must raise.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import argument_checks, saving, storage, torch_private
from suregrad._core.weak import SharedWeakSet
from suregrad.distributed import deepspeed
from suregrad.distributed.ownership import Ownership
from suregrad.losses import transfers

_SAMPLE_SHAPE = 64, 8  # about how many rows and columns of a weight are compared
_WEIGHT_CHANGED = (
    "The head's weight has changed since these logits were deferred, so they can no longer be "
    "computed. Read them before the optimizer's step: take the argmax or the metric then, or keep "
    "a .clone() made under torch.no_grad()."
)


class Settings(NamedTuple):
    """The options of `fuse`."""

    strict: bool = False
    memory_budget: int | None = None
    backend: str = "auto"


class Operands(NamedTuple):
    """The arguments of F.linear."""

    hidden: Tensor  # [..., hidden]
    weight: Tensor  # [vocab, hidden]
    bias: Tensor | None = None  # [vocab]

    def weights(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def tensors(self) -> list[Tensor]:
        return [self.hidden, *self.weights()]


class ThreadState(NamedTuple):
    """The autocast, grad and inference modes under which a call was made."""

    device_type: str
    autocast: torch.dtype | None
    grad: bool
    inference: bool

    @classmethod
    def current(cls, device: torch.device) -> "ThreadState":
        autocast = argument_checks.active_autocast(device.type)
        return cls(
            device.type, autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            if self.autocast != argument_checks.active_autocast(self.device_type):
                on = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, on))
            with torch.set_grad_enabled(self.grad):
                yield

    def restored_for_reading(self) -> contextlib.AbstractContextManager[None]:
        """Restores autocast, but leaves inference mode as the code that reads the logits has it.

        Gradients are on only if they were on at the call and are on for that code too.
        """
        grad = self.grad and torch.is_grad_enabled()
        return self._replace(grad=grad, inference=torch.is_inference_mode_enabled()).restored()


def _sample(weight: Tensor) -> Tensor:
    """A view of a few evenly spaced elements of a weight or a bias."""
    steps = (max(size // most, 1) for size, most in zip(weight.shape, _SAMPLE_SHAPE, strict=False))
    return weight.detach()[tuple(slice(None, None, step) for step in steps)]


def _differs(now: Tensor, then: Tensor) -> Tensor:
    """A 0-d boolean tensor. NaN counts as equal to NaN."""
    if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        raise RuntimeError(_WEIGHT_CHANGED)
    return (now.nan_to_num() != then.nan_to_num()).any()


_live_calls: "SharedWeakSet[HeadCall]" = SharedWeakSet()


def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A hook for every optimizer, which marks the calls whose weights its step has updated."""
    if calls := list(_live_calls):
        held = {id(x) for group in optimizer.param_groups for x in group["params"]}
        step = deepspeed.running_step()
        for call in calls:
            if call.ownership.is_updated_by(held, step):
                call.weight_updated = True


class HeadCall:
    """The operands of the call, and what is needed to notice that they have changed since.

    A write to a weight is noticed in three ways, as each alone misses some. Autograd's version
    counter sees in-place operations, `after_step` sees fused optimizers, and a sample of the values
    sees writes through `.data`.
    """

    def __init__(self, weight_owner: nn.Module, operands: Operands) -> None:
        hidden, weights = operands.hidden, operands.weights()
        if hidden.is_inference() or saving.is_borrowed(hidden):  # a write would go unnoticed
            hidden = hidden.clone()
        self.state = ThreadState.current(hidden.device)
        self.ownership, self.weight_updated = Ownership(weight_owner, weights), False
        weights = self.ownership.weights
        # A tensor gets a gradient if it requires one now, whatever `requires_grad_` is told before
        # the loss. So a frozen one is detached, and a view keeps a trained one in the graph.
        self._given = Operands(*(x if x.requires_grad else x.detach() for x in (hidden, *weights)))
        self._views = [x.view_as(x) if x.requires_grad else x for x in self._given.tensors()]
        self._hidden_version = torch_private.version(self._given.hidden)
        self._weight_versions = list(map(torch_private.version, self._given.weights()))
        self._weight_samples = [_sample(each).clone() for each in weights]
        _live_calls.add(self)

    @property
    def operands(self) -> Operands:
        """Each of them requires grad if it did at the call."""
        pairs = zip(self._given.tensors(), self._views, strict=True)
        return Operands(*(x if x.requires_grad else view for x, view in pairs))

    def detached_operands(self) -> Operands:
        """For computing logits without gradients. The weights are already in autocast's dtype.

        Autocast caches its cast of a parameter. If it made that cast here, with gradients off,
        later uses in the same autocast region would give the parameter no gradient.
        """
        hidden, *weights = (each.detach() for each in self._given.tensors())
        if self.state.autocast is not None and hidden.dtype != torch.float64:
            weights = [each.to(self.state.autocast) for each in weights]
        return Operands(hidden, *weights)

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        """Has the weights gathered, and raises unless the operands are as at the call."""
        with contextlib.ExitStack() as stack:
            if not self.weight_updated:
                stack.enter_context(self.ownership.gathered())
            self._check_unchanged()
            # The loss copies its label checks to the host anyway. These flags go along with them,
            # so they cost no further synchronisation with the device.
            for weight, sample in zip(self._given.weights(), self._weight_samples, strict=True):
                differs = _differs(_sample(weight), sample)
                stack.enter_context(transfers.raising_if(differs, _WEIGHT_CHANGED))
            yield

    def _check_unchanged(self) -> None:
        if torch_private.version(self._given.hidden) != self._hidden_version:
            raise RuntimeError(
                "The hidden states were changed in place after the fused head took them, so its "
                "logits can no longer be computed. Change a copy of them instead."
            )
        versions = list(map(torch_private.version, self._given.weights()))
        if self.weight_updated or versions != self._weight_versions:
            raise RuntimeError(_WEIGHT_CHANGED)
        storage.check_storage(linear_weight=self._given.weight)
