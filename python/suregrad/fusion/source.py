"""One call of a fused linear layer: all that is needed to compute its output later."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from suregrad import torch_private
from suregrad.distributed import fsdp
from suregrad.losses import checks, storage

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 8


class Settings(NamedTuple):
    strict: bool = False
    memory_budget: int | None = None
    backend: str = "auto"


class Mode(NamedTuple):
    """The thread's state at a call, under which it is computed later."""

    device_type: str
    autocast: torch.dtype | None
    grad: bool
    inference: bool

    @classmethod
    def now(cls, device: torch.device) -> "Mode":
        autocast = checks.active_autocast(device.type)
        return cls(
            device.type, autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        )

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            if self.autocast != checks.active_autocast(self.device_type):
                on = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, on))
            with torch.set_grad_enabled(self.grad):
                yield

    def for_reading(self) -> "Mode":
        """Whoever reads the logits now may want no gradient, or may add them to some that do."""
        grad = self.grad and torch.is_grad_enabled()
        return self._replace(grad=grad, inference=torch.is_inference_mode_enabled())


def _sample(tensor: Tensor) -> Tensor:
    most = (_SAMPLED_ROWS, _SAMPLED_COLUMNS)[: tensor.ndim]
    steps = (max(size // count, 1) for size, count in zip(tensor.shape, most, strict=True))
    return tensor.detach()[tuple(slice(None, None, step) for step in steps)]


def _is_same(now: Tensor, then: Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        return False
    return torch.equal(now, then) or torch.equal(now.nan_to_num(), then.nan_to_num())


_waiting: "weakref.WeakSet[Source]" = weakref.WeakSet()


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if sources := list(_waiting):
        groups = optimizer.param_groups
        stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for source in sources:
            source.stepped |= any(id(each) in stepped for each in source.parameters())


@functools.cache
def watch_optimizers() -> None:
    """Fused optimizers change a weight without telling autograd."""
    register_optimizer_step_post_hook(torch_private.opaque_to_compiler(_after_step))


class Source:
    def __init__(self, layer: nn.Module, hidden: Tensor, weights: list[Tensor]) -> None:
        """`weights` holds the weight, and the bias if there is one."""
        # An inference tensor would not tell if it were overwritten.
        hidden = hidden.clone() if hidden.is_inference() else hidden
        self.mode = Mode.now(hidden.device)
        self._units = fsdp.owners_of([layer])
        for unit in self._units:
            unit.keep_gathered()
        if not self.mode.grad and any(unit.frees_after_forward for unit in self._units):
            # With a copy, one rank alone can read the logits of an evaluation.
            weights, self._units = [each.clone() for each in weights], []
        # What is frozen now stays so for these logits, even if it is thawed before the loss.
        self._given = [x if x.requires_grad else x.detach() for x in (hidden, *weights)]
        # What trains now does so even if it is frozen before the loss: a view holds its edge.
        self._views = [x.view_as(x) if x.requires_grad else x for x in self._given]
        self.stepped = False
        self._layer = layer
        self._versions = list(map(torch_private.version, self._given))
        self._samples = [_sample(each).clone() for each in weights]  # `.data` hides a write too
        _waiting.add(self)

    @property
    def operands(self) -> list[Tensor]:
        """The hidden states and the weights. Each requires grad if it did at the call."""
        pairs = zip(self._given, self._views, strict=True)
        return [x if x.requires_grad else view for x, view in pairs]

    def constants(self) -> list[Tensor]:
        """`operands` for reading without gradients.

        Autocast may cache a parameter's rounded copy that was made with gradients off, and then
        cuts the parameter off from every later use. So it is not shown the parameters.
        """
        hidden, *weights = (each.detach() for each in self._given)
        if self.mode.autocast is not None and hidden.dtype != torch.float64:
            weights = [each.to(self.mode.autocast) for each in weights]
        return [hidden, *weights]

    def parameters(self) -> list[Tensor]:
        return [*self._given[1:], *self._layer.parameters()]

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        """Raises unless the operands are as they were at the call."""
        with contextlib.ExitStack() as stack:
            if not self.stepped:
                for unit in self._units:
                    stack.enter_context(unit.gathered(until_backward=False))
            self._check()
            yield

    def _check(self) -> None:
        versions = list(map(torch_private.version, self._given))
        if versions[0] != self._versions[0]:
            raise RuntimeError(
                "The hidden states were changed in place after the fused head took them, so its "
                "logits can no longer be computed. Change a copy of them instead."
            )
        pairs = zip(self._given[1:], self._samples, strict=True)
        changed = self.stepped or versions != self._versions
        if not changed:
            storage.check_storage(linear_weight=self._given[1])
        if changed or not all(_is_same(_sample(now), then) for now, then in pairs):
            raise RuntimeError(
                "The head's weight has changed since these logits were deferred, so they can no "
                "longer be computed. Read them before the optimizer's step: take the argmax or "
                "the metric then, or keep a .clone() made under torch.no_grad()."
            )
