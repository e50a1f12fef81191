"""The losses as modules."""

import inspect
from typing import Any

from torch import Tensor, nn

from suregrad.losses.functional import cross_entropy

_PER_CALL = ("input", "target", "weight", "token_weight", "divisor")


class CrossEntropyLoss(nn.Module):
    """`suregrad.cross_entropy` as a module, in the place of `torch.nn.CrossEntropyLoss`.

    Args:
        weight: Class weights, ``[C]``. They are a buffer, and so move with the module.
        **options: ``reduction``, ``ignore_index``, ``label_smoothing``, ``logit_scale``,
            ``softcap``, ``z_loss`` and ``backend``. Each becomes an attribute, and can be changed.
    """

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        parameters = inspect.signature(cross_entropy).parameters
        self._option_names = tuple(name for name in parameters if name not in _PER_CALL)
        for name in options.keys() - self._option_names:
            raise TypeError(
                f"CrossEntropyLoss has no option {name!r}. It takes "
                f"{', '.join(self._option_names)}; token_weight and divisor go with each call."
            )
        for name in self._option_names:
            setattr(self, name, options.get(name, parameters[name].default))
        self.register_buffer("weight", weight)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        divisor: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            token_weight=token_weight,
            divisor=divisor,
            **self._options(),
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())
