"""Looks after what a script computes before it trains: weights, data, a teacher's labels.

That may be millions of calls, so only the first few kinds of each operation are checked. If one
that went unchecked later needs a detour, its earlier results cannot be trusted.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from suregrad.doctor import host
from suregrad.doctor.checks.shared.review import KERNEL_FIX
from suregrad.doctor.cure import Cure
from suregrad.doctor.cure.trial import run_and_mend
from suregrad.doctor.detours import routes
from suregrad.doctor.reference import meta
from suregrad.doctor.trace.events import OperationCall

_MOST_KINDS = 8  # of shapes, strides and dtypes, for each operation


class Preparation:
    def __init__(self, cure: Cure) -> None:
        self._cure = cure
        self._kinds: defaultdict[Any, set[Hashable]] = defaultdict(set)
        self._unchecked: dict[str, str | None] = {}  # by op: the detour that it then had

    def run(self, call: OperationCall) -> Any:
        kinds, op = self._kinds[call.operation], str(call.operation)
        if routes.computes_values(call.about) and all(map(host.has_data, call.inputs)):
            is_full = len(kinds) >= _MOST_KINDS
            if not is_full and (kind := meta.signature(call.given.args)) not in kinds:
                kinds.add(kind)
                if mismatch := run_and_mend(call, self._cure.mend).mismatch:
                    call.trace.operations.add_fault(call.site, mismatch.description, KERNEL_FIX)
                return call.result
            if op not in self._unchecked:
                self._unchecked[op] = self._ways().get(op)
        return call.operation(*call.given.args, **call.given.kwargs)

    def _ways(self) -> dict[str, str]:
        return {each.op: each.via for each in self._cure.detours}

    def spoilt(self) -> list[str]:
        """The operations that ran unchecked, without the detour that they turned out to need."""
        return [op for op, via in self._ways().items() if self._unchecked.get(op, via) != via]
