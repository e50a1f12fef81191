"""How deferred logits are made, in two forms.

`Recipe.rows_of` computes any of their rows alone, for reductions over the vocabulary.
`Recipe.replay` repeats the user's own call on real tensors. Once any logits of a `Family` are
needed in full, all its calls are replayed, so views, in-place operations and hooks are exactly
those of the unfused model.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad import torch_private
from suregrad.fusion.source import Mode, Settings, Source

Operands = Mapping[Source, Sequence[Tensor]]
RowsOf = Callable[[Tensor, Operands], Tensor]


class Form(NamedTuple):
    """What the fused kernels can compute, from a linear layer's output z:

    y = inner * z
    y = outer * tanh(y)                  unless outer is None
    y = normalized * log_softmax(y)      unless normalized is None
    """

    inner: float = 1.0
    outer: float | None = None
    normalized: float | None = None

    def times(self, factor: float) -> "Form":
        if self.normalized is not None:
            return self._replace(normalized=self.normalized * factor)
        if self.outer is not None:
            return self._replace(outer=self.outer * factor)
        return self._replace(inner=self.inner * factor)

    def tanh(self) -> "Form | None":
        return self._replace(outer=1.0) if self[1:] == (None, None) else None

    def log_softmax(self) -> "Form | None":
        return self._replace(normalized=1.0) if self.normalized in (None, 1.0) else None

    def options(self) -> dict[str, Any] | None:
        """For the kernels, or None where float32 would not hold them."""
        outer = 1.0 if self.outer is None else self.outer
        if not all(1e-15 < abs(each) < 1e15 for each in (self.inner, outer)):
            return None
        softcap = None if self.outer is None else abs(outer)
        return {"logit_scale": self.inner * outer, "softcap": softcap}


class Family:
    """The logits that stem from one call of a head."""

    def __init__(self, settings: Settings, size: int) -> None:
        self.settings, self.size = settings, size
        self.trains = torch.is_grad_enabled()
        self.members: list[weakref.ref[Recipe]] = []  # parents come before their children
        self.hooks: list[Any] = []  # FSDP's, which must run before any backward through the head
        self.built = False
        self.bypassed = False  # some gradient will reach the head without passing the real logits
        region = torch_private.running_checkpoint()
        self.checkpoint: Callable[[], Any] = weakref.ref(region) if region else lambda: None

    def recipes(self) -> Iterator["Recipe"]:
        return (recipe for member in self.members if (recipe := member()) is not None)

    def absorb(self, other: "Family") -> None:
        if other is not self:
            for recipe in other.recipes():
                recipe.family = self
            self.members += other.members
            self.hooks += other.hooks
            self.bypassed |= other.bypassed

    def build(self) -> None:
        """A recipe that only its children needed is freed as soon as they are built."""
        if self.built:
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.leaving_checkpoints(self.checkpoint()))
            for source in dict.fromkeys(x for recipe in self.recipes() for x in recipe.sources):
                stack.enter_context(source.readable())
            for recipe in self.recipes():
                if recipe.real is None:
                    with recipe.mode.resumed():
                        recipe.real = recipe.replay(*(parent.real for parent in recipe.parents))
                    if not recipe.parents and recipe.real.requires_grad:
                        for hook in self.hooks:
                            recipe.real.register_hook(hook)
                    recipe.parents, recipe.peeked = (), None
        self.built = True


@dataclass(eq=False)
class Recipe:
    family: Family
    sources: tuple[Source, ...]
    twin: Tensor  # on the meta device: the shape, strides and dtype
    axis: int  # of the vocabulary
    rows: Tensor  # the head's input row at each position; of size 1 along `axis`
    in_order: bool  # `rows` counts through all of them
    rows_of: RowsOf  # gives [rows, vocabulary]
    form: Form | None
    differentiable: bool
    mode: Mode
    replay: Callable[..., Any]
    parents: tuple["Recipe", ...] = ()
    log_probabilities: float = 0.0  # they are a log_softmax times this, if it is not 0
    anchors: tuple[Tensor, ...] = ()  # nodes that must run in backward, though they get no gradient
    memo: dict[Any, Any] = field(default_factory=dict)  # shared by recipes of the same softmax
    real: Any = None
    peeked: Tensor | None = None
    placeholder: Callable[[], Any] = lambda: None

    def __post_init__(self) -> None:
        self.family.members.append(weakref.ref(self))

    @classmethod
    def of_call(cls, source: Source, settings: Settings) -> "Recipe":
        hidden, weight = source.operands[:2]
        leading, mode = hidden.shape[:-1], source.mode
        dtype = hidden.dtype if hidden.dtype == torch.float64 else mode.autocast or hidden.dtype
        twin = torch.empty((*leading, weight.shape[0]), dtype=dtype, device="meta")
        rows = torch.arange(leading.numel(), device=hidden.device).view(*leading, 1)

        def rows_of(wanted: Tensor, operands: Operands) -> Tensor:
            hidden, *weights = operands[source]
            wanted = wanted.clone() if wanted.is_inference() else wanted  # autograd may save it
            with mode.for_reading().resumed():
                return F.linear(hidden.reshape(-1, hidden.shape[-1])[wanted], *weights)

        return cls(
            Family(settings, twin.numel()),
            (source,),
            twin,
            len(leading),
            rows,
            in_order=True,
            rows_of=rows_of,
            form=Form(),
            differentiable=mode.grad,
            mode=mode,
            replay=lambda: F.linear(*source.operands),
        )

    @property
    def vocab(self) -> int:
        return self.twin.shape[self.axis]

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (*self.twin.shape[: self.axis], *self.twin.shape[self.axis + 1 :])

    @property
    def operands(self) -> list[Tensor]:
        return [each for source in self.sources for each in source.operands]

    def constants(self) -> list[Tensor]:
        return [each for source in self.sources for each in source.constants()]

    def child(
        self,
        replay: Callable[..., Any],
        step: Callable[[Tensor], Tensor] | None = None,
        **changes: Any,
    ) -> "Recipe":
        """`step` is what the call does to [rows, vocabulary], if it changes any value."""
        mode = changes.pop("mode", None) or Mode.now(self.rows.device)
        before = changes.pop("rows_of", self.rows_of)

        def rows_of(wanted: Tensor, operands: Operands) -> Tensor:
            values = before(wanted, operands)
            with mode.for_reading().resumed():
                values = values if step is None else step(values)
            return values if mode.grad else values.detach()

        fields = {
            "differentiable": self.differentiable and mode.grad,
            "parents": (self,),
            "memo": {},
            "log_probabilities": self.log_probabilities if step is None else 0.0,
            "rows_of": before if step is None and mode.grad else rows_of,
            **changes,
        }
        fresh: dict[str, Any] = {"real": None, "peeked": None, "placeholder": lambda: None}
        return dataclasses.replace(self, mode=mode, replay=replay, **fields, **fresh)

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for source in self.sources:
                stack.enter_context(source.readable())
            yield

    def reader(self) -> Callable[[Tensor | slice, Sequence[Tensor]], Tensor]:
        """Gives the logits at flat positions, from stand-ins for `operands`."""
        rows, sources, rows_of = self.rows.reshape(-1), self.sources, self.rows_of

        def read(positions: Tensor | slice, stand_ins: Sequence[Tensor]) -> Tensor:
            each = iter(stand_ins)
            return rows_of(rows[positions], {x: [next(each) for _ in x.operands] for x in sources})

        return read

    def peek(self) -> Tensor:
        """The values of these logits alone, with no gradient. They must not be written to."""
        if self.real is not None:
            return self.real.detach()  # type: ignore[no-any-return]
        if self.peeked is None:
            with self.readable():
                values = self.reader()(slice(None), self.constants())
            self.peeked = (
                values.detach().reshape(*self.token_shape, self.vocab).movedim(-1, self.axis)
            )
        return self.peeked
