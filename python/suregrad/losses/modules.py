"""The losses as modules."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from suregrad import torch_private
from suregrad.distributed import dtensors, world
from suregrad.losses import checks, chunks
from suregrad.losses.functional import cross_entropy, linear_cross_entropy
from suregrad.losses.heads import Output
from suregrad.losses.labels import reciprocal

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
    """The head is no child of the loss, so that it is not saved, moved or sharded twice."""
    if not callable(head):
        raise TypeError(
            f"head is a {type(head).__name__}, but must be the output module, such as "
            "model.lm_head."
        )
    vars(loss)["head"] = head
    Output(head)  # so that FSDP keeps it gathered from the very first forward


def _flat_tokens(hidden: Any, feature_dims: int = 1) -> Tensor:
    if not isinstance(hidden, Tensor) or hidden.ndim == 0:
        raise TypeError("hidden must be a tensor of shape [..., D].")
    if world.is_dtensor(hidden):
        from torch.distributed.tensor import Replicate

        sharded: Any = hidden
        hidden = sharded.redistribute(placements=[Replicate()] * sharded.device_mesh.ndim)
    return hidden.reshape(hidden.shape[:-feature_dims].numel(), *hidden.shape[-feature_dims:])  # type: ignore[no-any-return]


def _scored_in_chunks(output: Output, hidden: Tensor, target: Tensor, options: Any) -> Tensor:
    rows, (call, parameters) = _flat_tokens(hidden), output.in_chunks()
    devices = [rows.device] if rows.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(devices):
        # Detached, or autocast might cache copies of them that are cut off from the graph.
        probe = call(rows.new_zeros(2, rows.shape[-1]), [x.detach() for x in parameters])
    if world.is_dtensor(rows) or world.is_dtensor(probe) or any(map(world.is_dtensor, parameters)):
        raise ValueError(
            "Under tensor parallelism, LinearCrossEntropyLoss takes only a plain linear head. Use "
            "ChunkedLoss, and have the head's output gathered with output_layouts=Replicate()."
        )
    if not isinstance(probe, Tensor) or probe.ndim != 2:
        raise TypeError("The head must turn [tokens, D] into a tensor of [tokens, vocabulary].")
    vocab = probe.shape[-1]
    checks.check_target_of(hidden, vocab, target)
    return chunks.cross_entropy_by_chunks(
        lambda live, shared: call(shared[0][live], shared[1:]),
        [rows, *parameters],
        vocab,
        target,
        **options,
    )


def _is_bare(head: Any) -> bool:
    """Whether its call is F.linear and no more, in terms that the compiler can trace."""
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
    output = Output(head)

    def compute(hidden: Tensor) -> Tensor:
        if (weights := output.linear_weights()) is None:
            return _scored_in_chunks(output, hidden, target, options)
        return linear_cross_entropy(hidden, weights[0], target, linear_bias=weights[1], **options)

    return output.around(hidden, compute)


def sum_over_chunks(
    head: Any,
    hidden: Tensor,
    count: int,
    loss_of: Callable[[Any, slice, torch.Size], Tensor],
    feature_dims: int = 1,
    target: Tensor | None = None,
) -> Tensor:
    """`loss_of` takes a chunk's output, its tokens, and the leading shape of all hidden states."""
    output = Output(head)

    def compute(hidden: Tensor) -> Tensor:
        rows, (call, parameters) = _flat_tokens(hidden, feature_dims), output.in_chunks()
        parts = max(min(count, len(rows)), 1)
        ends = [len(rows) * part // parts for part in range(parts + 1)]

        def score(chunk: slice, shared: Sequence[Tensor]) -> Tensor:
            loss = loss_of(call(shared[0][chunk], shared[1:]), chunk, hidden.shape[:-feature_dims])
            if not isinstance(loss, Tensor) or loss.ndim:
                raise ValueError('loss_fn must return one number, a sum: use reduction="sum".')
            return loss.to(torch.promote_types(loss.dtype, torch.float32))

        slices = [slice(*pair) for pair in itertools.pairwise(ends)]
        first, *rest = chunks.by_chunks(score, slices, [rows, *parameters], [target])
        return sum(rest, first + 0)

    return output.around(hidden, compute)


def _declared_reduction(loss_fn: Any) -> Any:
    """That of a partial function, a loss module or one of torch's functions. Else None."""
    keywords = getattr(loss_fn, "keywords", {})
    reduction = keywords.get("reduction", getattr(loss_fn, "reduction", None))
    if reduction is None and getattr(loss_fn, "__module__", "") == "torch.nn.functional":
        return "mean"
    return reduction


class ChunkedLoss(nn.Module):
    """Any head and any loss, with one chunk of the head's output alive at a time.

    Backward computes each chunk again. Gradients are summed over the chunks in float32.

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
        target, given = dtensors.whole(target), checks.divisor_tensor(divisor, "mean")

        def loss_of(output: Any, chunk: slice, leading: torch.Size) -> Tensor:
            if target.shape[: len(leading)] != leading:
                raise ValueError(
                    f"target has shape {tuple(target.shape)}, but must start with hidden's leading "
                    f"dimensions, {tuple(leading)}."
                )
            flat = target.reshape(leading.numel(), *target.shape[len(leading) :])
            return self.loss_fn(output, flat[chunk])

        total = sum_over_chunks(self.head, hidden, self.num_chunks, loss_of, target=target)
        return total if given is None else total * reciprocal(float(given))
