"""Which values each forward operation was computed from, whether or not autograd follows them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from suregrad.distributed import fsdp
from suregrad.doctor.report import FORWARD
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall, tensors_in
from suregrad.doctor.trace.inventory import memory_of

# torch also detaches tensors for its own purposes, so the line of source has to say it.
_LEAVES_AUTOGRAD = re.compile(r"detach|\.data\b|tolist|numpy|tensor\(")
_MOST_PARTS = 4  # what is computed from so many parameters and nothing else is still a weight


class _Node(NamedTuple):
    """One operation."""

    sources: tuple[int, ...]  # the nodes that made its inputs
    parameters: frozenset[Tensor]  # those that it read, or a cast or a product of


class Dataflow:
    """A check passes its `on_operation` and `after_kernel` on to it."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._made_by: Any = WeakIdKeyDictionary()  # a node, by the memory of its result
        self._weights: Any = WeakIdKeyDictionary()  # parameters, by the memory that stands for them
        self._escapes: set[int] = set()  # the nodes whose result was read behind autograd's back

    def _sources(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        found = (self._made_by.get(memory_of(x)) for x in tensors)
        return tuple(x for x in found if x is not None)

    def on_operation(self, call: OperationCall) -> None:
        if call.place.phase != FORWARD:
            return
        for tensor in call.inputs:
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                self._weights[memory_of(tensor)] = frozenset([fsdp.sharded_parameter(tensor)])
        if call.about.name == "detach":
            lines = call.place.lines
            if lines and _LEAVES_AUTOGRAD.search(places.source_text(lines[0])):
                self._escapes.update(self._sources(call.inputs))
        elif call.place.function is None and not call.about.is_view:
            is_followed = torch.is_grad_enabled()
            unseen = (x for x in call.inputs if not (is_followed and x.requires_grad))
            self._escapes.update(self._sources(unseen))

    def after_kernel(self, call: OperationCall) -> None:
        if call.place.phase != FORWARD:
            return
        weights = [self._weights.get(memory_of(x)) for x in call.inputs]
        parameters = frozenset[Tensor]().union(*filter(None, weights))
        results = tensors_in(call.result)
        is_float = any(x.is_floating_point() or x.is_complex() for x in results)
        if is_float and weights and all(weights) and len(parameters) <= _MOST_PARTS:
            for result in results:
                self._weights.setdefault(memory_of(result), parameters)
            return
        number = len(self._nodes)
        self._nodes.append(_Node(self._sources(call.inputs), parameters))
        for result in results:
            self._made_by[memory_of(result)] = number
            self._weights.pop(memory_of(result), None)
        # tolist() reads the memory directly, so only the line of source can show it.
        if not is_float or any("tolist" in places.source_text(x) for x in call.place.lines):
            self._escapes.add(number)

    @functools.cached_property
    def dropped(self) -> set[Tensor]:
        """Parameters that were applied to data, and whose results never left autograd.

        If one has no gradient, then its results were not cut off, but were of no use to the loss.
        """
        escaped = set(self._escapes)
        for number in reversed(range(len(self._nodes))):
            if number in escaped:
                escaped.update(self._nodes[number].sources)
        applied = {x for node in self._nodes for x in node.parameters}
        return applied.difference(*(self._nodes[number].parameters for number in escaped))

    def uses(self, trained: set[Tensor]) -> defaultdict[Tensor, set[bool]]:
        """For each parameter's uses, whether the operation also depended on a trained parameter."""
        found, depends = defaultdict[Tensor, set[bool]](set), list[bool]()
        for sources, parameters in self._nodes:
            depends.append(any(depends[x] for x in sources) or not trained.isdisjoint(parameters))
            for parameter in parameters:
                found[parameter].add(depends[-1])
        return found
