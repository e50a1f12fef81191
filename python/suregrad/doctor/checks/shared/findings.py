"""Builds a finding about a place in the user's step, while the step is still being traced."""

from suregrad.doctor.report import Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import Entry


def at(
    trace: Trace, where: Entry | Place, kind: str, severity: str, message: str, fix: str
) -> Finding:
    place, op = (where.place, where.op) if isinstance(where, Entry) else (where, None)
    module, source = trace.inventory.first_name(place.modules), places.describe_lines(place)
    return Finding(
        kind, severity, message, fix, op=op, module=module, phase=place.phase, source=source
    )
