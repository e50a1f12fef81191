"""What the doctor found, for programs, terminals and logs."""

import contextlib
import dataclasses
import json
import math
import os
import textwrap
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from suregrad._core.text import counted, listed, printable

ERROR, WARNING = "error", "warning"
FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
CURES, DOES_NOT_CURE = "cures it", "does not cure it"
_JSON_VERSION = 1  # rises only if a key goes or changes its meaning
_WIDTH = 100


@dataclass
class Finding:
    """One cause of trouble.

    Attributes:
        kind: Such as ``"wrong_result"`` or ``"zero_gradient"``.
        severity: ``"error"`` or ``"warning"``.
        parameters: The names of those that are affected.
        op: An operation such as ``"aten.mm.default"``, or the name of a custom Function's node.
        module: As in ``named_modules()``, so ``""`` is the model itself.
        phase: ``"forward"``, ``"backward"`` or ``"optimizer"``.
        inputs: The dtype, shape, strides and device of each of the operation's tensors.
        source: The line that called the operation, and then your own line that led there.
        cures: What was tried, and what came of it.
        reproducer: The path of the script that was saved.
    """

    kind: str
    severity: str
    message: str
    fix: str
    parameters: list[str] = field(default_factory=list)
    _: KW_ONLY
    op: str | None = None
    module: str | None = None
    phase: str | None = None
    inputs: list[str] = field(default_factory=list)
    source: list[str] = field(default_factory=list)
    cures: dict[str, str] = field(default_factory=dict)
    reproducer: str | None = None

    def __str__(self) -> str:
        place = [
            self.phase or "",
            "" if self.module is None else f"in {self.module or 'the model'}",
        ]
        details = {
            "operation": [self.op or ""],
            "where": [", ".join(filter(None, place))],
            "inputs": self.inputs,
            "source": self.source,
            "parameters": [listed(self.parameters)],
            "tried": [f"{name} {outcome}" for name, outcome in self.cures.items()],
            "saved": [self.reproducer or ""],
            "fix": [self.fix],
        }
        return _section(f"{self.severity}: {self.kind}", self.message, details)


@dataclass(eq=False)
class Detour:
    """An operation that is routed round its kernel. As a context manager, it is removed at exit.

    Attributes:
        op: Such as ``"aten.mm.default"``, or ``"torch.compile"``.
        via: ``"contiguous"``, ``"float32"``, ``"decomposition"``, ``"cpu"`` or ``"eager"``.
        fault: What the doctor saw go wrong, if it was the doctor that installed the detour.
        cost: The seconds that it adds to the call that went wrong. None if it was not timed.
        calls: How often one step calls the operation, if the doctor has counted.
    """

    op: str
    via: str
    _: KW_ONLY
    fault: str = ""
    cost: float | None = None
    calls: int = 0

    def __post_init__(self) -> None:
        self.undo = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy describes the detour, but cannot remove it."""
        return {**vars(self), "undo": contextlib.ExitStack()}

    @property
    def line(self) -> str:
        """The line of Python that installs it."""
        return f'suregrad.detour("{self.op}", "{self.via}")'

    def remove(self) -> None:
        """Gives the operation back to its kernel. A second call does nothing."""
        self.undo.close()

    def __enter__(self) -> "Detour":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __str__(self) -> str:
        cost = "Whatever compiling gained." if self.via == "eager" else ""
        if self.cost is not None:
            cost = f"{self.cost * 1e3:,.2f} ms more for the call that went wrong."
            cost += f" A step makes {counted(self.calls, 'call')}." if self.calls else ""
        text = _section(f"detour: {self.op}, via {self.via}", self.fault, {"cost": [cost]})
        return f"{text}\n  {'next time':<12}{printable(self.line)}"  # unbroken, to be copied


def _section(title: str, text: str, details: dict[str, list[str]]) -> str:
    lines = [_paragraph("", title), _paragraph("  ", text)]
    for label, texts in details.items():
        for number, each in enumerate(filter(None, texts)):
            lines.append(_paragraph(f"  {'' if number else label:<12}", each))
    return "\n".join(filter(None, lines))


def owner_of(names: list[str]) -> str | None:
    """The innermost module that holds all these parameters, for `Finding.module`."""
    paths = [name.split(".")[:-1] for name in names]
    return ".".join(os.path.commonprefix(paths)) if paths else None  # noqa: RUF071 (of lists)


def _paragraph(label: str, text: str) -> str:
    """Names and paths are never broken, so that they can be searched for and copied."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass
class Report:
    """The result of a check.

    Attributes:
        findings: The root cause comes first.
        unchecked: What could not be verified, and why.
        verified: How many things of each kind were checked, such as ``{"operation": 1200}``.
        complete: False if a part of the input, such as a checkpoint's file, could not be read.
        share: The share of the step's operation calls that were compared with a reference, from 0
            to 1. None if no step was traced.
        detours: Those that ``cure=True`` has installed.
    """

    findings: list[Finding] = field(default_factory=list)
    _: KW_ONLY
    unchecked: list[str] = field(default_factory=list)
    verified: dict[str, int] = field(default_factory=dict)
    complete: bool = True
    share: float | None = None
    detours: list[Detour] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that an earlier release pickled gets the defaults of newer attributes."""
        vars(self).update({**vars(Report()), **state})

    @property
    def errors(self) -> list[Finding]:
        """The findings that are not mere warnings."""
        return [finding for finding in self.findings if finding.severity == ERROR]

    @property
    def ok(self) -> bool:
        """Something was verified, all input could be read, and no finding is an error."""
        return any(self.verified.values()) and self.complete and not self.errors

    def raise_on_error(self) -> None:
        """Raises `PreflightError` unless the report is ok."""
        if not self.ok:
            raise PreflightError(self)

    def to_json(self) -> str:
        """An object with ``version``, ``ok`` and the attributes. Releases may add keys."""
        document = {"version": _JSON_VERSION, "ok": self.ok, **dataclasses.asdict(self)}
        return json.dumps(document, indent=2)

    def _headline(self) -> str:
        errors, warnings = len(self.errors), len(self.findings) - len(self.errors)
        found = counted(errors, "error") if errors else "no error"
        found += f" and {counted(warnings, 'warning')}" if warnings else ""
        checked = [counted(number, noun) for noun, number in self.verified.items() if number]
        if not checked and not self.findings:
            return "suregrad could verify nothing."
        verdict = f"suregrad found {found}."
        if not self.complete:
            partly = f" It found {found} in the rest." if self.findings else ""
            verdict = f"suregrad could not read everything.{partly}"
        if self.share is not None:  # rounded down, so that 100% means all
            verdict += f" It verified {math.floor(self.share * 1000) / 10:g}% of the operations."
        return verdict + (f" It checked {listed(checked)}." if checked else "")

    def __str__(self) -> str:
        parts = [_paragraph("", self._headline()), *map(str, [*self.findings, *self.detours])]
        if self.unchecked:
            lines = [_paragraph("  - ", text) for text in self.unchecked]
            parts.append("\n".join(["Not checked:", *lines]))
        return "\n\n".join(parts)


class _ReportError(RuntimeError):
    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class PreflightError(_ReportError):
    """The doctor found an error, or could verify nothing. `report` has the details."""


class TrainingError(_ReportError):
    """A `Monitor` found that training has gone wrong. `report` has the details."""


class TrainingWarning(UserWarning):
    """A `Monitor` found something that may be meant, such as an expert that is never chosen."""
