"""Turns the tensors of a call into the tape's `Ref`s, by knowing what each storage holds.

An argument that autograd treats as a constant although it was computed from the weights, as after
`.detach()` or `torch.no_grad()`, is kept with its value. A playback holds it there, and so means
the same function as autograd does. Integer results, such as the choice of experts, are held too.
"""

import itertools
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import storage, torch_private
from suregrad.distributed import fsdp
from suregrad.doctor import host
from suregrad.doctor.reference.operations import flat_results
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import BACKWARD
from suregrad.doctor.trace import places
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import Entry, Kept, Layout, ModelCall, Ref, Slot

# The operations that pick each token's score. The gradient of their result says which ones count.
SCORING = (
    "nll_loss_forward",
    "nll_loss2d_forward",
    "gather",
    "index",
    "suregrad::loss",
    "suregrad::token_stats",
)
_SAMPLE = 16
_MOST_GATHERED = 4 << 30  # bytes of host memory on each rank


class Version(NamedTuple):
    """What a storage holds now."""

    slot: Slot
    writer: Entry
    sample: host.Array  # of its elements, to notice writes that no operation made
    is_side_result: bool = False  # such as a norm's mean, which only a backward operation reads


def is_float(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or not host.has_data(tensor):
        return False
    return memory_of(tensor) is not tensor and not (tensor.is_neg() or tensor.is_conj())


def whole_storage(tensor: Tensor) -> Tensor:
    """All of its storage, flat."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def _sample(tensor: Tensor, dtype: torch.dtype) -> host.Array:
    if tensor.dtype != dtype or not host.is_readable(tensor):
        return np.zeros(0)
    whole = whole_storage(tensor)
    return host.take(whole, host.spread(len(whole), _SAMPLE))


def _is_leaf(tensor: Tensor) -> bool:
    return torch_private.base_of(tensor).is_leaf


def _leaves_behind(tensor: Tensor) -> list[Tensor]:
    if not tensor.requires_grad:
        return []
    base = torch_private.base_of(tensor)
    return [base] if base.is_leaf else places.leaves_from([base.grad_fn])


def _note_gradient(entry: Entry | None, gradient: Tensor | None) -> None:
    if entry is not None and gradient is not None:
        with torch_private.unobserved():
            entry.gradient = host.copy(gradient) if host.is_readable(gradient) else None


class Ledger:
    def __init__(self, trace: Trace) -> None:
        self._trace, self.numbers = trace, itertools.count()
        self._versions: Any = WeakIdKeyDictionary()  # by storage
        self._kept: Any = WeakIdKeyDictionary()  # by storage: each Kept that shares it
        self.gathered: dict[Tensor, Tensor] = {}  # host copies, until the next backward pass ends
        self.call: ModelCall | None = None  # the latest
        # Inside a Function gradients are off, so `requires_grad` no longer shows what is constant.
        self.scope: FrameType | None = None  # from which the outermost one was called
        self.stopped: Any = WeakIdKeyDictionary()  # tensors that are constant there

    def version(self, tensor: Tensor) -> Version | None:
        version: Version | None = self._versions.get(memory_of(tensor))
        return None if version is None or version.writer.is_released else version

    def is_from_weights(self, tensor: Tensor) -> bool:
        """Whether it is a trained weight, or computed from one while gradients were on."""
        version = self.version(tensor)
        parameter = self._trace.inventory.parameter_behind(tensor)
        is_trained = tensor.requires_grad or (parameter is not None and parameter.requires_grad)
        return is_trained or (version is not None and version.writer.from_weights)

    def forget(self, tensor: Tensor) -> None:
        """Something that is not on the tape writes to it."""
        self._versions.pop(memory_of(tensor), None)

    def _copy_of_gathered(self, weight: Tensor) -> Tensor | None:
        """FSDP frees a gathered weight after each use, so a playback needs a copy."""
        if weight not in self.gathered and fsdp.sharded_parameter(weight) is not weight:
            held = sum(x.nbytes for x in self.gathered.values())
            if held + weight.nbytes <= _MOST_GATHERED and host.has_data(weight):
                self.gathered[weight] = host.copy_with_strides(weight)
        return self.gathered.get(weight)

    def keep(self, tensor: Tensor) -> Kept:
        base = torch_private.base_of(tensor)
        if (copy := self._copy_of_gathered(base)) is not None and tensor.dtype == base.dtype:
            start = tensor.storage_offset() - base.storage_offset()
            return Kept(copy.as_strided(tensor.shape, tensor.stride(), start), True, tensor.device)
        is_weight = isinstance(base, nn.Parameter) or (base.requires_grad and base.is_leaf)
        kept = Kept(tensor.detach(), is_weight)
        self._kept.setdefault(memory_of(tensor), weakref.WeakSet()).add(kept)
        return kept

    def before_write(self, tensor: Tensor) -> None:
        for kept in list(self._kept.pop(memory_of(tensor), ())):
            if kept.is_weight or not host.has_data(kept.tensor):
                kept.overwritten_at = next(self.numbers)
            else:
                kept.tensor = kept.tensor.clone()

    def leaf(self, tensor: Tensor) -> Tensor | None:
        base: Tensor | None = torch_private.base_of(tensor)
        if self.scope is not None:  # the chunked losses read weights through detached aliases
            parameter = self._trace.inventory.parameter_behind(tensor)
            base = base if parameter is None or isinstance(base, nn.Parameter) else parameter
        if base is None or not (base.requires_grad and base.is_leaf and is_float(base)):
            return None
        start = tensor.storage_offset() - base.storage_offset()
        return base if 0 <= start <= storage.span(base) - storage.span(tensor) else None

    def _passes_gradient(self, tensor: Tensor, entry: Entry, grad_enabled: bool) -> bool:
        if self.scope is not None:
            return tensor.requires_grad or tensor not in self.stopped
        version = self.version(tensor)
        in_backward = entry.place.phase == BACKWARD and version and version.is_side_result
        return grad_enabled and bool(tensor.requires_grad or in_backward)

    def ref(self, tensor: Tensor, entry: Entry, grad_enabled: bool) -> Ref:
        """A stopped result is not kept yet, as it need not be if the entry has no gradient."""
        if not is_float(tensor):
            entry.has_gradient |= tensor.requires_grad and grad_enabled
            entry.unrecorded += _leaves_behind(tensor)
            shape = () if tensor.is_nested else tuple(tensor.shape)
            return Ref(Layout(shape, (), 0, tensor.dtype), kept=self.keep(tensor))
        layout, version = Layout.of(tensor), self.version(tensor)
        passes = self._passes_gradient(tensor, entry, grad_enabled)
        entry.has_gradient |= passes and tensor.requires_grad
        if version is None:
            if passes and (leaf := self.leaf(tensor)) is not None:
                entry.has_gradient = entry.from_weights = True
                within = layout._replace(offset=layout.offset - int(leaf.storage_offset()))
                return Ref(within, kept=self.keep(leaf), leaf=leaf)
            entry.unrecorded += _leaves_behind(tensor) if passes else []
            return Ref(layout, kept=self.keep(tensor))
        writer, now = version.writer, _sample(tensor, version.slot.dtype)
        if len(now) == len(version.sample) and not np.array_equal(now, version.sample, True):
            entry.spoiled = writer
        ref = Ref(layout, version.slot, writer)
        entry.from_weights |= writer.from_weights
        is_cut = self.scope is None and tensor.requires_grad and _is_leaf(tensor)
        if passes and writer.has_gradient and not is_cut:
            entry.has_gradient = True
            self._watch_gradient(writer, tensor)
        elif writer.from_weights:
            ref.kept = self.keep(tensor)
        if passes and not writer.has_gradient:
            entry.unrecorded += _leaves_behind(tensor)
        return ref

    def _watch_gradient(self, writer: Entry, tensor: Tensor) -> None:
        if writer.name not in SCORING or writer.gradient is not None or self.scope is not None:
            return
        base, result = torch_private.base_of(tensor), next(iter(writer.results), None)
        is_first = result is not None and result.slot is self._versions[memory_of(tensor)].slot
        if is_first and base.requires_grad:
            writer.gradient, entry = torch.empty(0), weakref.ref(writer)
            base.register_hook(lambda gradient: _note_gradient(entry(), gradient))

    def entry(
        self, name: str, operation: Any, place: Place, given: Arguments, grad_enabled: bool
    ) -> Entry:
        entry = Entry(next(self.numbers), name, operation, place, [], {})
        args, kwargs = given.mapped(lambda key, tensor: self.ref(tensor, entry, grad_enabled))
        entry.args, entry.kwargs = list(args), dict(kwargs)
        entry.call = self.call if place.modules else None
        entry.may_hide_stops = self.scope is not None and bool(places.users_line(self.scope))
        return entry

    def mark_written(self, ref: Ref, tensor: Tensor) -> None:
        ref.is_written = True
        if ref.kept is not None and ref.leaf is None and is_float(tensor):
            ref.kept = Kept(whole_storage(tensor).clone())
            ref.slot = ref.slot or Slot(len(ref.kept.tensor), tensor.dtype, tensor.device)

    def note_results(self, entry: Entry, inputs: Sequence[Tensor], results: Any) -> None:
        for ref, tensor in zip(entry.refs, inputs, strict=True):
            if ref.is_written and ref.slot is not None:
                sample = _sample(tensor, ref.slot.dtype)
                self._versions[memory_of(tensor)] = Version(ref.slot, entry, sample)
        known = {id(memory_of(x)): ref for ref, x in zip(entry.refs, inputs, strict=True)}
        for number, result in enumerate(flat_results(results)):
            is_kept = isinstance(result, Tensor) and is_float(result)
            if not is_kept or not result.numel() or id(memory_of(result)) in known:
                entry.results.append(None)
                continue
            slot = Slot(len(whole_storage(result)), result.dtype, result.device)
            entry.results.append(ref := Ref(Layout.of(result), slot))
            known[id(memory_of(result))] = ref
            sample = _sample(result, result.dtype)
            self._versions[memory_of(result)] = Version(slot, entry, sample, number > 0)
