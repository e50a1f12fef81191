"""The exceptions and warnings that are suregrad's own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from suregrad.doctor.report import Report


class BackendError(RuntimeError):
    """A backend cannot run here, or gave a wrong answer to its first-use check."""


class NoLabelsWarning(UserWarning):
    """A mean was taken over no live token, or over a zero denominator, so nothing is learnt."""


class LogitsMaterializedWarning(UserWarning):
    """A fused model's logits had to be built. They are right, but take their usual memory."""


class _ReportError(RuntimeError):
    def __init__(self, report: "Report") -> None:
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
