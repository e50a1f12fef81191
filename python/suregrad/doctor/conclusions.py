"""Turns the evidence of watched steps into a report."""

import os

from suregrad import torch_private
from suregrad.doctor import numeric_findings, reproducer, scan
from suregrad.doctor.evidence import UNDETERMINED, Evidence
from suregrad.doctor.parameter_findings import ParameterReview
from suregrad.doctor.places import Site
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.subject import Subject, owner_of
from suregrad.text import counted, first_line

Folder = str | os.PathLike[str] | None


def _save(finding: Finding, site: Site, folder: str | os.PathLike[str], report: Report) -> None:
    try:
        if site.capture is None:
            raise Unverifiable("its kernel is out of the dispatcher's sight")
        finding.reproducer = str(reproducer.save(site.capture, folder, finding.message))
    except (Unverifiable, OSError, RuntimeError) as error:
        reason = str(error) if isinstance(error, Unverifiable) else first_line(error)
        report.unchecked.append(f"no reproducer was saved for {site.op}: {reason}")


def of_operations(
    subject: Subject, evidence: Evidence, save_to: Folder = None
) -> tuple[Report, Site | None]:
    """The report, and the call that its first finding blames if that is an error."""
    found = numeric_findings.find(subject, evidence)
    report = Report([finding for finding, _ in found])
    report.verified = {
        "operation": evidence.checked.total(),
        "custom gradient": evidence.functions_checked,
    }
    for (name, reason), calls in evidence.skipped.items():
        if reason != UNDETERMINED or not (evidence.checked[name] or evidence.has_numeric_error):
            report.unchecked.append(f"{name} ({counted(calls, 'call')}): {reason}")
    finding, root = found[0] if found and found[0][0].severity == ERROR else (None, None)
    if finding and root and save_to is not None and finding.kind != "no_labels":
        _save(finding, root, save_to, report)
    return report, root


def _review_buffers(subject: Subject, report: Report) -> None:
    """A NaN in running statistics leaves training as it is, and spoils evaluation."""
    names = [
        name
        for prefix, module in subject.modules.items()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if scan.is_scannable(buffer) and scan.scan(buffer).nans
    ]
    if names:
        message = f"{counted(len(names), 'buffer')}: NaN, which these steps' loss does not show."
        fix = "Reset them or load them again, if evaluation or a later step reads them."
        finding = Finding("non_finite", WARNING, message, fix, names, module=owner_of(names))
        report.findings.append(finding)


def of_training(
    subject: Subject, evidence: Evidence, save_to: Folder = None, complete: bool = True
) -> Report:
    """`complete` is False if a step was cut short, so that missing gradients mean nothing."""
    with torch_private.unobserved():
        report, root = of_operations(subject, evidence, save_to)
        trained = evidence.backward_passes or any(
            x.had_gradient for x in evidence.histories.values()
        )
        if not subject.trainable:
            message, fix = "The model has no trainable parameter.", "Unfreeze what should learn."
            report.findings.append(Finding("no_gradient", ERROR, message, fix))
        elif complete and trained:
            ParameterReview(subject, evidence, report, root).run()
            report.verified["parameter"] = len(subject.trainable)
        elif complete:
            message = "The step ran no backward pass, so no parameter got a gradient."
            fix = "Return the loss from the step, or call backward() and the optimizer in it."
            names = subject.names_of(subject.trainable)
            report.findings.append(Finding("no_gradient", ERROR, message, fix, names))
        if not evidence.has_numeric_error:
            _review_buffers(subject, report)
    report.findings.sort(key=lambda finding: finding.severity != ERROR)
    return report
