"""The losses as modules."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad.backends.audit import audited
from suregrad.distributed import world
from suregrad.losses import checks, chunks, dtensors
from suregrad.losses.chunk_loop import Chunk
from suregrad.losses.chunk_mode import ThroughChunk
from suregrad.losses.chunked_head import ChunkedHead, checked_sum
from suregrad.losses.functional import cross_entropy, linear_cross_entropy
from suregrad.losses.heads import OutputModule
from suregrad.losses.labels import divided

_PER_CALL = ("input", "linear_weight", "linear_bias", "target", "weight", "token_weight", "divisor")


class _WithOptions(nn.Module):
    """Each option of a loss function is an attribute, and can be changed."""

    weight: Tensor | None

    def __init__(self, function: Any, weight: Tensor | None, options: dict[str, Any]) -> None:
        super().__init__()
        parameters = inspect.signature(function).parameters
        self._option_names = tuple(name for name in parameters if name not in _PER_CALL)
        if unknown := options.keys() - self._option_names:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}. It takes "
                f"{', '.join(self._option_names)}; token_weight and divisor go with each call."
            )
        for name in self._option_names:
            setattr(self, name, options.get(name, parameters[name].default))
        self.register_buffer("weight", weight)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class CrossEntropyLoss(_WithOptions):
    """`suregrad.cross_entropy` as a module, in the place of `torch.nn.CrossEntropyLoss`.

    Args:
        weight: Class weights, ``[C]``. They are a buffer, and so move with the module.
        **options: ``reduction``, ``ignore_index``, ``label_smoothing``, ``logit_scale``,
            ``softcap``, ``z_loss`` and ``backend``. Each becomes an attribute, and can be changed.
    """

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(cross_entropy, weight, options)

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


def _hold(loss: nn.Module, head: Any) -> None:
    """Stores the head, but not as a submodule, so that it is not saved, moved or sharded twice."""
    if not callable(head):
        raise TypeError(
            f"head is a {type(head).__name__}, but must be the output module, such as "
            "model.lm_head."
        )
    vars(loss)["head"] = head
    OutputModule(head)  # so that FSDP keeps it gathered from the very first forward


def _scored_in_chunks(output: OutputModule, hidden: Tensor, target: Tensor, options: Any) -> Tensor:
    head = ChunkedHead(output, hidden)
    chunks.check_not_tensor_parallel(*head.inputs)
    entries = target.shape[-1] if isinstance(target, Tensor) and target.ndim else 0
    if not checks.holds_probabilities(target, (*hidden.shape[:-1], entries), hidden.device):
        checks.check_target_of(hidden, target)
    with world.voting_last():
        return chunks.cross_entropy_of_head(head, target, **options)


def _is_bare(head: Any) -> bool:
    """Whether the head is a plain nn.Linear without hooks. torch.compile can trace this test."""
    plain = type(head) is nn.Linear and "forward" not in head.__dict__
    return plain and torch_private.is_unhooked(head)


class LinearCrossEntropyLoss(_WithOptions):
    """`suregrad.linear_cross_entropy` through a model's output module, sharded or not.

    Args:
        head: The output module. One that is more than a linear map, such as a LoRA or quantised
            head, is called chunk by chunk. Under FSDP, build the loss after sharding.
        **options: Those of `linear_cross_entropy`. Each becomes an attribute, and can be changed.
    """

    head: Any

    def __init__(self, head: Callable[[Tensor], Tensor], **options: Any) -> None:
        super().__init__(linear_cross_entropy, options.pop("weight", None), options)
        _hold(self, head)

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        divisor: float | Tensor | None = None,
    ) -> Tensor:
        head = self.head
        options: dict[str, Any] = {
            "weight": self.weight,
            "token_weight": token_weight,
            "divisor": divisor,
        }
        options.update(self._options())
        if torch.compiler.is_compiling() and _is_bare(head) and not world.is_distributed():
            return linear_cross_entropy(
                hidden, head.weight, target, linear_bias=head.bias, **options
            )
        return _through_head(head, hidden, target, options)  # type: ignore[no-any-return]


@torch_private.graph_break
def _through_head(head: Any, hidden: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    output = OutputModule(head)

    def compute(hidden: Tensor) -> Tensor:
        if (weights := output.linear_weights()) is None:
            return _scored_in_chunks(output, hidden, target, options)
        return linear_cross_entropy(hidden, weights[0], target, linear_bias=weights[1], **options)

    return output.around(hidden, compute)


def _declared_reduction(loss_fn: Any) -> Any:
    """The reduction of a partial function, a loss module or one of torch's functions, or None."""
    keywords = getattr(loss_fn, "keywords", {})
    reduction = keywords.get("reduction", getattr(loss_fn, "reduction", None))
    if reduction is None and getattr(loss_fn, "__module__", "") == "torch.nn.functional":
        return "mean"
    return reduction


@audited
def _times(loss: Tensor, factor: Tensor) -> Tensor:
    return loss * factor.to(loss.dtype)


class ChunkedLoss(nn.Module):
    """Any head and any loss, with one chunk of the head's output alive at a time.

    Each chunk's gradients are computed with its loss, and summed over the chunks in float32.

    Args:
        head: The output module. Under FSDP, build the loss after sharding.
        loss_fn: Takes a chunk's output and target, and returns a sum.
    """

    head: Any

    def __init__(
        self, head: Callable[[Tensor], Any], loss_fn: Callable[..., Tensor], *, num_chunks: int = 8
    ) -> None:
        super().__init__()
        if type(num_chunks) is not int or num_chunks < 1:
            raise ValueError(
                f"num_chunks is {num_chunks!r}, but must be a whole number, 1 or more."
            )
        if (reduction := _declared_reduction(loss_fn)) not in (None, "sum"):
            raise ValueError(
                f"loss_fn has reduction={reduction!r}, but must return a sum. Give it "
                'reduction="sum", and pass the number of tokens as divisor.'
            )
        self.loss_fn, self.num_chunks = loss_fn, num_chunks
        _hold(self, head)

    @torch_private.graph_break
    def forward(
        self, hidden: Tensor, target: Tensor, *, divisor: float | Tensor | None = None
    ) -> Tensor:
        output, target = OutputModule(self.head), dtensors.whole(target)
        return output.around(hidden, lambda hidden: self._sum(output, hidden, target, divisor))

    def _sum(self, output: OutputModule, hidden: Tensor, target: Tensor, divisor: Any) -> Tensor:
        head = ChunkedHead(output, hidden)
        with world.raising_together(head.meshes):
            target_of, given = head.reader("target", target), checks.divisor_tensor(divisor, "mean")
        # Each chunk is divided, so that the gradients computed in forward are the final ones.
        one = torch.tensor(1.0, dtype=torch.float64, device="cpu")
        factor = one if given is None else divided(one, given)

        def loss_of(chunk_output: Any, chunk: Chunk) -> Tensor:
            own = target_of(chunk)
            # Under tensor parallelism, the next chunk needs every rank.
            with world.raising_together(head.meshes), world.voting_last():
                with ThroughChunk(chunk, len(own)):
                    loss = self.loss_fn(chunk_output, own)
                loss = checked_sum(loss)
            return _times(loss, factor)

        return head.summed_loss(loss_of, self.num_chunks, self.loss_fn)
