"""`fusion_report`: what was fused, what was not, and why."""

import collections
import re
from dataclasses import dataclass, field

from torch import nn

from suregrad._core import torch_private
from suregrad.fusion import heads, record
from suregrad.fusion.body import install as body
from suregrad.fusion.record import Fusion
from suregrad.losses.heads import is_tied_linear


@dataclass(frozen=True)
class FusionReport:
    """What `fuse` has done for one model, since it was called.

    Attributes:
        head: The head's name, as in ``named_modules()``. None if the model is not fused.
        calls: How many times suregrad has stood in for the head, by any route.
        built: The operations that made the logits be built.
        layers: For each other module that runs on suregrad's kernels, the kernel.
        skipped: For each module that was left to torch, the reason.
    """

    head: str | None = None
    calls: int = 0
    built: list[str] = field(default_factory=list)
    layers: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.head is None and not (self.layers or self.skipped):
            return "The model is not fused."
        times = "once" if self.calls == 1 else f"{self.calls} times"
        head = f"Head: {self.head or 'the model itself'}. suregrad has stood in for it {times}."
        lines = ["The model has no fused head." if self.head is None else head]
        if self.built:
            lines.append(f"The logits were built for: {'; '.join(self.built)}.")
        lines += [f"Fused: {names} ({kernel})." for names, kernel in _grouped(self.layers)]
        lines += [f"Not fused: {names}, because {why}." for names, why in _grouped(self.skipped)]
        return "\n".join(lines)


def _grouped(texts: dict[str, str]) -> list[tuple[str, str]]:
    """Names that differ only in their numbers, and have the same text, become one with a `*`."""
    groups = collections.defaultdict(list)
    for name, text in texts.items():
        groups[re.sub(r"\b\d+\b", "*", name), text].append(name)
    return [
        (names[0] if len(names) == 1 else f"{len(names)} of {pattern}", text)
        for (pattern, text), names in groups.items()
    ]


def heads_of(model: nn.Module) -> dict[Fusion, str]:
    """Each record of the model, and the name of its outermost head."""
    found: dict[Fusion, str] = {}
    for name, each in heads.candidates(model).items():
        module = each.linear if is_tied_linear(each) else each
        for fusion in record.fusions():
            for place in fusion.places.get(module, ()):
                if place in torch_private.children(module):
                    found.setdefault(fusion, f"{name}.{place}".lstrip("."))
        if own := record.fusion_of(module):
            found.setdefault(own, name)
    return found


def head_modules(model: nn.Module) -> set[nn.Module]:
    named = heads.candidates(model)
    found = (named[name] for name in heads_of(model).values())
    return {each.linear if is_tied_linear(each) else each for each in found}


def fusion_report(model: nn.Module) -> FusionReport:
    """Tells what `fuse` has done for a model so far. Ask after a step, and print the result.

    Args:
        model: The model that was fused, or a wrapper around it, such as DDP or a PEFT model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    found = heads_of(model)
    layers, skipped = body.outcomes(model, head_modules(model))
    return FusionReport(
        head=next(iter(found.values()), None),
        calls=sum(each.calls for each in found),
        built=list(dict.fromkeys(name for each in found for name in each.built)),
        layers=layers,
        skipped={name: each.obstacle for each, name in found.items() if each.obstacle} | skipped,
    )
