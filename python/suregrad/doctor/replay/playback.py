"""Plays a part of the tape back, with other weights or inputs, and in another precision."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import storage
from suregrad._core.text import first_line
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference.operations import flat_results
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.randomness import RandomState
from suregrad.doctor.trace.tape import Entry, Kept, Layout, Ref, Slot

# Other libraries' kernels may read a tensor's memory without looking at its dtype.
_TAKE_ANY_DTYPE = ("aten", "prims", "suregrad")
# Some operations change a small argument without saying so, as batch norm does its statistics.
_LARGEST_COPIED = 1 << 16


def _flat(tensor: Tensor, slot: Slot) -> Tensor:
    return tensor.as_strided((slot.size,), (1,), 0)


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def values_of(kept: Kept) -> Tensor:
    tensor = kept.tensor
    if tensor.layout == torch.strided and not tensor.is_nested and storage.missing_bytes(tensor):
        raise Unverifiable("the weights are freed after use, as by FSDP1, or by FSDP2 above 4 GiB")
    if kept.overwritten_at is not None:
        raise Unverifiable("a weight changed between forward and the end of backward")
    return tensor


class Playback:
    """Computes `wanted` again. Call it with the dispatch modes and autograd off.

    Subclasses change what it computes, through `leaf`, `instead` and `after`.

    Args:
        dtype: Float tensors are widened to at least this, wherever the operation allows.
    """

    def __init__(self, wanted: Sequence[Ref], dtype: torch.dtype | None, progress: Progress):
        self._wanted, self.dtype, self._progress = wanted, dtype, progress
        self.entries = tape.ancestors(wanted)
        self.was_narrowed = False  # an operation could not take `dtype`
        self._memory: dict[Slot, Tensor] = {}

    def leaf(self, ref: Ref, values: Tensor) -> Tensor:
        """The values to use for a leaf, with the same strides."""
        return values

    def instead(self, entry: Entry, args: list[Any]) -> Tensor | None:
        """The entry's first result, or None to run its operation."""
        return None

    def after(self, entry: Entry) -> None:
        """The entry has run. `view` gives its results, which may be changed in place."""

    # ---- Arguments -------------------------------------------------------------------------------

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        is_float = dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)
        return torch.promote_types(dtype, self.dtype) if self.dtype and is_float else dtype

    def view(self, slot: Slot | None, layout: Layout) -> Tensor:
        assert slot is not None
        memory = self._memory[slot].view(self._wide(layout.dtype))
        return memory.as_strided(layout.shape, layout.stride, layout.offset)

    def _tensor(self, ref: Ref, is_function: bool = False) -> Tensor:
        if ref.writer is not None and not ref.is_stopped:
            return self.view(ref.slot, ref.layout)
        assert ref.kept is not None
        kept = values_of(ref.kept)
        dtype, layout = self._wide(kept.dtype), ref.layout
        kept = kept if ref.kept.device is None else kept.to(ref.kept.device)
        if ref.leaf is not None:
            if dtype != kept.dtype or is_function:
                kept = kept.new_empty_strided(kept.shape, kept.stride(), dtype=dtype).copy_(kept)
            values = self.leaf(ref, kept)
            offset = values.storage_offset() + layout.offset
            return values.as_strided(layout.shape, layout.stride, offset)
        copies = ref.is_written or is_function or kept.numel() <= _LARGEST_COPIED
        if ref.is_written and ref.slot is not None:
            self._memory[ref.slot] = kept.to(dtype, copy=True)
            return self.view(ref.slot, layout)
        return kept.to(dtype, copy=copies)

    def _argument(self, value: Any, entry: Entry) -> Any:
        if isinstance(value, list):
            return [self._argument(each, entry) for each in value]
        if isinstance(value, Ref):
            return self._tensor(value, entry.is_function)
        return self._wide(value) if isinstance(value, torch.dtype) else value

    # ---- Entries ---------------------------------------------------------------------------------

    def _call_as_recorded(self, entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the operation with the dtypes that it first had."""
        written = []

        def narrow(recorded: Any, value: Any) -> Any:
            if isinstance(recorded, list):
                return list(map(narrow, recorded, value))
            if not isinstance(recorded, Ref):
                return recorded
            narrowed = value.to(recorded.layout.dtype)
            self.was_narrowed |= narrowed is not value
            if recorded.is_written and narrowed is not value:
                written.append((value, narrowed))
            return narrowed

        args = list(map(narrow, entry.args, args))
        kwargs = {name: narrow(entry.kwargs[name], x) for name, x in kwargs.items()}
        with contextlib.ExitStack() as stack:
            if entry.autocast:
                stack.enter_context(torch.autocast(*entry.autocast, cache_enabled=False))
            results = entry.operation(*args, **kwargs)
        for value, narrowed in written:
            if not torch.equal(value.to(narrowed.dtype), narrowed):
                value.copy_(narrowed)
        return results

    def _call(self, entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (result := self.instead(entry, args)) is not None:
            is_in_place = isinstance(entry.args[0], Ref) and entry.args[0].is_written
            return args[0].copy_(result) if is_in_place else result
        if entry.random_state is not None:
            entry.random_state.restore()
        elif entry.name == tape.INPUT:
            return entry.operation(*args)
        elif entry.operation.namespace in _TAKE_ANY_DTYPE:
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # no such kernel
                return entry.operation(*args, **kwargs)
        if entry.name.startswith("_scaled_dot_product"):  # tagged as random, even with no dropout
            with contextlib.suppress(RuntimeError):
                return entry.operation(*args, **kwargs)
        return self._call_as_recorded(entry, args, kwargs)

    def _store(self, ref: Ref, result: Tensor) -> None:
        assert ref.slot is not None
        slot, layout = ref.slot, ref.layout._replace(dtype=self._wide(ref.layout.dtype))
        if Layout.of(result) == layout and _size(result) >= slot.size:
            self._memory[slot] = _flat(result, slot)
        else:
            self._memory[slot] = result.new_zeros(slot.size, dtype=layout.dtype)
            self.view(slot, layout).copy_(result)

    def _play(self, entry: Entry, readers: Counter[Slot | None]) -> None:
        if entry.is_released:
            raise Unverifiable("an earlier backward pass has freed a part of it")
        args = [self._argument(each, entry) for each in entry.args]
        kwargs = {name: self._argument(each, entry) for name, each in entry.kwargs.items()}
        results = flat_results(self._call(entry, args, kwargs))
        for number, (ref, result) in enumerate(zip(entry.results, results, strict=False)):
            if ref is not None and (readers[ref.slot] or not number):
                self._store(ref, result)
        self.after(entry)
        readers.subtract(ref.slot for ref in entry.refs)
        for ref in (*entry.refs, *filter(None, entry.results)):
            if ref.slot is not None and not readers[ref.slot]:
                self._memory.pop(ref.slot, None)

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        states = [x.random_state for x in self.entries if x.random_state is not None]
        before = RandomState({device for state in states for device in state.devices})
        try:
            yield
        finally:
            before.restore()
            self._memory = {}

    def run(self) -> list[Tensor]:
        refs = [*self._wanted, *(ref for entry in self.entries for ref in entry.refs)]
        readers = Counter(ref.slot for ref in refs)
        with self._leaving_no_trace():
            for entry in self.entries:
                self._progress.tick("playing forward back")
                try:
                    self._play(entry, readers)
                except Unverifiable:
                    raise
                except Exception as error:
                    reason = f"{entry.op} cannot be run again ({first_line(error)})"
                    raise Unverifiable(reason) from error
            return [self._tensor(ref) for ref in self._wanted]
