"""Which tensor of one checkpoint is which of another.

Wrappers such as DDP and `torch.compile` change the names, and so does the dict that a state_dict is
saved in. Tensors are paired only if their shapes agree, and never by a guess between equal choices.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from suregrad.doctor.tools.checkpoints import suffixes
from suregrad.doctor.tools.checkpoints.folders import Part
from suregrad.doctor.tools.checkpoints.tensors import Saved

_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module|base_layer)\."
)
# The usual keys for a whole model. Only these are taken off both sides, since encoder.weight is
# not decoder.weight.
_CONTAINERS = re.compile(r"((model|base_model|net|network|app|weights|\w*state(_dict)?)\.)+")
_MOST_PREFIX = 8  # components

_Key = tuple[str, tuple[int, ...]]  # a name and a shape
Pairs = dict[Saved, Saved]


def _unwrapped(tensor: Saved) -> str:
    return _WRAPPERS.sub("", tensor.name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each prefix of the name, from the empty one on, and what follows it."""
    parts = name.split(".", _MOST_PREFIX)
    for count in range(len(parts)):
        rest = ".".join(parts[count:])
        yield name[: len(name) - len(rest)], rest


def _unambiguous(ranked: Iterable[tuple[_Key, tuple[int, int], Saved]]) -> dict[_Key, Saved]:
    """For each key the tensor of the best rank, unless two have that rank."""
    best: dict[_Key, tuple[tuple[int, int], Saved | None]] = {}
    for key, rank, tensor in ranked:
        if key not in best or rank < best[key][0]:
            best[key] = rank, tensor
        elif rank == best[key][0]:
            best[key] = rank, None
    return {key: tensor for key, (_, tensor) in best.items() if tensor}


class _Pool:
    """Tensors to choose from. Of several with one name, the one in the uppermost folder counts."""

    def __init__(self, parts: Iterable[Part]) -> None:
        ranked = [
            ((len(part.folder.parts), suffixes.rank(part.name)), each)
            for part in parts
            for each in part.tensors
            if each.has_floats
        ]
        self._exact = _unambiguous(((x.name, x.form), rank, x) for rank, x in ranked)
        self._plain = _unambiguous(((_unwrapped(x), x.form), rank, x) for rank, x in ranked)

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[_Key, str], list[tuple[str, Saved]]]:
        """By what follows a prefix, and by the kind of that prefix."""
        found = defaultdict(list)
        for (name, form), tensor in self._plain.items():
            for prefix, rest in _splits(name):
                found[(rest, form), _kind(prefix)].append((prefix, tensor))
        return found

    def pair(self, tensors: list[Saved]) -> Pairs:
        pairs = {x: found for x in tensors if (found := self._exact.get((x.name, x.form)))}
        taken = set(pairs.values())
        for each in tensors:
            found = self._plain.get((_unwrapped(each), each.form))
            if found and each not in pairs and found not in taken:
                pairs[each] = found
        shifted = self._past_prefix([x for x in tensors if x not in pairs], set(pairs.values()))
        # Beside a model that is paired already, a few names that fit are chance.
        return pairs | shifted if len(shifted) >= sum(bool(x.shape) for x in pairs) else pairs

    def _past_prefix(self, tensors: list[Saved], taken: set[Saved]) -> Pairs:
        """Takes off the prefixes that pair the most, unless others do as well."""
        choices: dict[tuple[str, str], Pairs] = defaultdict(dict)
        for each in tensors:
            for ours, rest in _splits(_unwrapped(each)):
                for kind in _FITTING[_kind(ours)]:
                    for theirs, found in self._by_ending.get(((rest, each.form), kind), ()):
                        if found not in taken:
                            choices[ours, theirs][each] = found
        best = max(choices.values(), key=len, default={})
        return {} if any(len(x) == len(best) and x != best for x in choices.values()) else best


def _kind(prefix: str) -> str:
    return "none" if not prefix else "container" if _CONTAINERS.fullmatch(prefix) else "other"


_FITTING = {"none": ("container", "other"), "container": ("none", "container"), "other": ("none",)}


class Counterparts:
    """Looks in the file of the same name, or else in the same folder, or else anywhere."""

    def __init__(self, theirs: list[Part], our_folders: Collection[Path]) -> None:
        places: dict[tuple[Path | str, ...], list[Part]] = defaultdict(list)
        for part in theirs:
            places[part.folder, part.name].append(part)
            places[(part.folder,)].append(part)
            # text_encoder belongs to our text_encoder, though text_encoder_2 has the same names.
            if part.folder == Path() or part.folder not in our_folders:
                places[(part.name,)].append(part)
                places[()].append(part)
        self._pool = functools.cache(lambda place: _Pool(places.get(place, ())))

    def of(self, part: Part) -> Pairs:
        tensors = [each for each in part.tensors if each.has_floats]
        for place in (part.folder, part.name), (part.folder,), (part.name,), ():
            if pairs := self._pool(place).pair(tensors):
                return pairs
        return {}
