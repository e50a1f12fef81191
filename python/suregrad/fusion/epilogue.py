"""The arithmetic on logits that the fused kernels can do themselves, after the matrix product."""

from typing import Any, NamedTuple


class Epilogue(NamedTuple):
    """These steps, in this order, from the linear layer's output z:

        y = scale * z
        y = tanh_scale * tanh(y)                  unless tanh_scale is None
        y = log_softmax_scale * log_softmax(y)    unless log_softmax_scale is None

    `times`, `tanh` and `log_softmax` give the epilogue after one more operation, or None if the
    result cannot be written as these steps.
    """

    scale: float = 1.0
    tanh_scale: float | None = None
    log_softmax_scale: float | None = None

    @property
    def only_scales(self) -> bool:
        return self.tanh_scale is None and self.log_softmax_scale is None

    def times(self, factor: float) -> "Epilogue":
        if self.log_softmax_scale is not None:
            return self._replace(log_softmax_scale=self.log_softmax_scale * factor)
        if self.tanh_scale is not None:
            return self._replace(tanh_scale=self.tanh_scale * factor)
        return self._replace(scale=self.scale * factor)

    def tanh(self) -> "Epilogue | None":
        return self._replace(tanh_scale=1.0) if self.only_scales else None

    def log_softmax(self) -> "Epilogue | None":
        fits = self.log_softmax_scale in (None, 1.0)  # a second log_softmax changes nothing
        return self._replace(log_softmax_scale=1.0) if fits else None

    def kernel_options(self) -> dict[str, Any] | None:
        """The first two steps as options of the loss, or None if they might not fit in float32."""
        tanh_scale = 1.0 if self.tanh_scale is None else self.tanh_scale
        if not all(1e-15 < abs(each) < 1e15 for each in (self.scale, tanh_scale)):
            return None
        softcap = None if self.tanh_scale is None else abs(tanh_scale)
        return {"logit_scale": self.scale * tanh_scale, "softcap": softcap}
