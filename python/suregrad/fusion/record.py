"""What `fuse` knows of one model: its options, where its head is, and how the head was used."""

import weakref
from typing import Any

from torch import nn

from suregrad._core.weak import SharedWeakSet
from suregrad.fusion.head_call import Settings

ATTRIBUTE = "_suregrad_fusion"  # of a fused layer

_fusions: "SharedWeakSet[Fusion]" = SharedWeakSet()


class Fusion:
    """It outlives the head module itself, which a resize or PEFT may replace."""

    def __init__(self, model: nn.Module | None, settings: Settings) -> None:
        self.settings = settings
        self._model = None if model is None else weakref.ref(model)
        self.layers: SharedWeakSet[nn.Module] = SharedWeakSet()  # those that are fused
        # The modules of the model in which a new head may take the old one's place, by its name.
        self.places: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
        self.calls = 0  # calls of the head that we stood in for
        self.builds = 0  # and those whose logits were built, with a warning
        self.built: dict[str, None] = {}  # the operations that made logits be built, in order
        self.first_shapes: dict[str, list[int]] = {}  # of the logits that each has warned of
        self.obstacle: str | None = None  # why the head last gave real logits, or is not fused
        self.warned = False  # of an optimizer step that went round us
        # For each optimizer, `calls + builds` at its last step.
        self.seen_by: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        _fusions.add(self)

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fusion":
        """A copy starts at the model, so `memo` already has every module above the head."""
        new = memo[id(self)] = Fusion(memo.get(id(self.model)), self.settings)
        for parent, names in self.places.items():
            if id(parent) in memo:
                new.places[memo[id(parent)]] = set(names)
        return new


# Where a fused model's head has been replaced by one that is not fused, no layer holds the record.
headless: "weakref.WeakKeyDictionary[nn.Module, Fusion]" = weakref.WeakKeyDictionary()


def fusions() -> list[Fusion]:
    """All that are in force."""
    return [each for each in _fusions if list(each.layers) or each.places]


def fusion_of(module: nn.Module) -> Fusion | None:
    """None unless the module is a fused layer."""
    return vars(module).get(ATTRIBUTE)


def fusion_within(module: nn.Module) -> Fusion | None:
    return next(filter(None, map(fusion_of, module.modules())), None)
