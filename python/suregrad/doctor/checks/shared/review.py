"""`Review`: what a check is given after the traced steps, and how it words its findings."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from suregrad._core.text import counted, first_line, listed
from suregrad.doctor.arguments import Folder
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.report import BACKWARD, ERROR, FORWARD, OPTIMIZER, Finding, Report, owner_of
from suregrad.doctor.trace import places, reproducer
from suregrad.doctor.trace.places import Site
from suregrad.doctor.trace.record import Trace

FREEZE = "If that is meant, freeze them with requires_grad_(False)."
TRY_A_CURE = "preflight(..., cure=True) and suregrad run --cure look for a detour round it. Or else"
KERNEL_FIX = (
    f"The kernel is at fault, not your model. {TRY_A_CURE} avoid this operation, or change the "
    "version of torch or of the device's backend. To report it, save a reproducer with save_to= or "
    "--save-to."
)


def grouped(parameters: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> dict[Any, Any]:
    """A list of parameters for each key, so that those with the same trouble share a finding."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[key(parameter)].append(parameter)
    return groups


class Cause(NamedTuple):
    finding: Finding
    site: Site | None  # the call that it blames, if the trace saw it


class Review:
    """`complete` is False if a step was cut short, so that missing gradients mean nothing.

    `on_any_rank` tells whether a flag is set on any rank. Every rank must call it alike.
    """

    def __init__(
        self, trace: Trace, complete: bool = True, on_any_rank: Callable[[bool], bool] = bool
    ) -> None:
        self.trace, self.inventory, self.report = trace, trace.inventory, Report()
        self.gradients, self.updates = trace.backward.gradients, trace.optimizer.updates
        self.complete, self.on_any_rank = complete, on_any_rank
        has_gradients = trace.backward.passes or any(x.present for x in self.gradients.values())
        # Whether the steps went far enough to judge the parameters.
        self.trained = bool(complete and has_gradients and self.inventory.trainable)
        self.causes: list[Cause] = []
        self.root: Site | None = None  # the call that the first finding blames, if it is an error
        self._unchecked: defaultdict[str, list[Tensor]] = defaultdict(list)  # by reason

    # ---- Calls that are at fault -----------------------------------------------------------------

    def add_cause(self, finding: Finding, site: Site) -> None:
        """Keeps `causes` with the errors first, and otherwise in the order of their calls."""
        self.causes.append(Cause(finding, site))
        self.causes.sort(key=lambda x: (x.finding.severity != ERROR, x.site.order if x.site else 0))

    def report_causes(self, save_to: Folder) -> None:
        """Starts the report with the causes, and saves a reproducer of the root cause."""
        self.report.findings = [cause.finding for cause in self.causes]
        if not self.causes or self.causes[0].finding.severity != ERROR:
            return
        finding, self.root = self.causes[0]
        if self.root is None or save_to is None or finding.kind == "no_labels":
            return
        try:
            finding.reproducer = str(reproducer.save(self.root.capture, save_to, finding.message))
        except (Unverifiable, OSError, RuntimeError) as error:
            reason = str(error) if isinstance(error, Unverifiable) else first_line(error)
            self.report.unchecked.append(f"no reproducer was saved for {self.root.op}: {reason}")

    def located(self, site: Site, blame_function: bool = True) -> dict[str, Any]:
        """The fields of a Finding that say where a call was."""
        module = self.inventory.first_name(site.place.modules)
        if module is None and site.place.phase == OPTIMIZER:
            module = owner_of(self.inventory.names_of(site.parameters))
        return {
            "op": (blame_function and site.place.function) or site.op,
            "module": module,
            "phase": site.place.phase,
            "inputs": site.inputs,
            "source": places.describe_lines(site.place),
        }

    def affected_by(self, site: Site) -> list[str]:
        """The parameters that a faulty call harms. In forward, that is every trainable one."""
        in_forward = site.place.phase == FORWARD
        return self.inventory.names_of(self.inventory.trainable if in_forward else site.parameters)

    def blame_root(self, parameters: Sequence[Tensor], consequence: str) -> None:
        """Adds to the root cause's finding, in place of a finding of their own."""
        root = self.report.findings[0]
        if parameters and root.kind != "no_labels":
            count = counted(len(parameters), "parameter")
            root.message += f" As a result, {count} had {consequence}."
            named = {*root.parameters, *self.inventory.names_of(parameters)}
            root.parameters = [name for name in self.inventory.parameters if name in named]

    # ---- Parameters ------------------------------------------------------------------------------

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        """Those that should have learnt in these steps."""
        if not self.trained:
            return []
        untrained = healthy.untrained_models(self.trace)
        self.leave_unchecked(list(untrained), "their model has no gradient and no optimizer")
        return [x for x in self.inventory.trainable if x.numel() and x not in untrained]

    @functools.cached_property
    def idle(self) -> dict[Tensor, healthy.IdleBranch]:
        return healthy.idle_branches(self.inventory, self.has_gradient)

    def has_gradient(self, parameter: Tensor) -> bool:
        """Whether its gradient was nonzero in any of the steps."""
        return self.gradients[parameter].nonzero

    def add(self, kind: str, parameters: list[Tensor], what: str, fix: str, **fields: Any) -> None:
        """Adds a finding about parameters: an error in backward, unless `fields` say otherwise."""
        names = self.inventory.names_of(parameters)
        message = f"{counted(len(parameters), 'trainable parameter')}: {what}"
        fields = {"severity": ERROR, "phase": BACKWARD, "module": owner_of(names), **fields}
        if parameters:
            finding = Finding(kind, message=message, fix=fix, parameters=names, **fields)
            self.report.findings.append(finding)

    def leave_unchecked(self, parameters: list[Tensor], why: str) -> None:
        """Parameters that several checks leave for the same reason share one line."""
        if parameters:
            self._unchecked[why] += parameters
            names = listed(self.inventory.names_of(self._unchecked[why]), 2)
            others = [line for line in self.report.unchecked if not line.endswith(why)]
            self.report.unchecked = [*others, f"{names}: {why}"]
