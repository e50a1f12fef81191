"""Sees every operation that reaches the dispatcher, checks it, and follows what it made."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad import torch_private
from suregrad.distributed import fsdp
from suregrad.doctor import host, places, reproducer
from suregrad.doctor.evidence import UNDETERMINED, Evidence
from suregrad.doctor.places import BACKWARD, FORWARD, OPTIMIZER, Locator, Place, Site
from suregrad.doctor.progress import Progress
from suregrad.doctor.provenance import Provenance, Reading
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.check import Checker, Verdict
from suregrad.doctor.reference.operations import Description
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.subject import Subject

_ROUTING = ("topk", "argmax", "argmin", "max", "sort", "multinomial", "nonzero")
_USUAL_IGNORE_INDEX = -100
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


def _tensors(results: Any) -> list[Tensor]:
    return [each for each in operations.flat_results(results) if isinstance(each, Tensor)]


def _has_labels(about: Description, given: Arguments, result: Any) -> bool | None:
    """None for an operation that says nothing about labels."""
    if about.name in ("nll_loss_forward", "nll_loss2d_forward"):
        return bool((host.values(given.args[1]) != given.args[4]).any())
    if about.name in ("suregrad::loss", "suregrad::token_stats"):
        return bool(result[2 if about.name.endswith("loss") else 5].item())
    compares = about.name in ("ne", "eq") and not about.written
    if compares and type(given.args[1]) is int and given.args[1] == _USUAL_IGNORE_INDEX:
        return bool((host.values(given.args[0]) != _USUAL_IGNORE_INDEX).any())
    return None


class Watch(torch_private.DispatchMode):
    def __init__(self, subject: Subject, progress: Progress, capture: bool = False) -> None:
        super().__init__()
        self.subject, self.evidence = subject, Evidence()
        self.locator, self.provenance = Locator(), Provenance(subject)
        self.capture = capture
        # Decides whether an operation is looked at. `suregrad run` waits for training to start.
        self.wants: Callable[[Place], bool] = lambda place: True
        self.on_overflow: Callable[[], None] = lambda: None
        self.on_generator: Callable[[torch.Generator], None] = lambda generator: None
        self.on_module: Callable[[torch.nn.Module], None] = lambda module: None  # at its first run
        self._checker, self._progress = Checker(), progress
        self._read: set[Tensor] = set()  # parameters
        self._order, self._process = 0, os.getpid()

    def site(self, op: str, place: Place, inputs: Sequence[Tensor]) -> Site:
        self._order += 1
        return Site(self._order, op, place, places.describe_tensors(inputs))

    def observe_boundary(self, name: str, place: Place, given: Any, made: Any) -> None:
        """Follows what a kernel made out of the dispatcher's sight."""
        inputs = _tensors(given)
        reading = Reading(inputs, functools.cache(lambda: self.site(name, place, inputs)))
        with torch_private.unobserved():
            for output in _tensors(made):
                self.provenance.observe_boundary(reading, output)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = Arguments(args, kwargs or {})
        inputs = [tensor for _, tensor in given.tensors()]
        if any(map(torch_private.is_fake, inputs)) or os.getpid() != self._process:
            return operation(*args, **given.kwargs)
        if torch_private.schema(operation) is None:
            self.evidence.skipped[str(operation), "it hides its operations"] += 1
            return operation(*args, **given.kwargs)
        if any(map(host.is_wrapper, inputs)):
            return NotImplemented  # the subclass turns it into operations on plain tensors
        place = self.locator.here()
        if not self.wants(place) or operation.namespace in ("profiler", "prim"):
            return operation(*args, **given.kwargs)
        about = operations.describe(operation)
        self._note_context(about, given, inputs, place)
        computes = not (about.communicates or about.leaves_garbage or about.reshapes_in_place)
        if not computes or about.name == "promote_types":
            return operation(*args, **given.kwargs)
        return self._run(operation, about, given, inputs, place)

    def _note_context(
        self, about: Description, given: Arguments, inputs: Sequence[Tensor], place: Place
    ) -> None:
        evidence = self.evidence
        evidence.communications += about.communicates
        evidence.random |= about.random and "attention" not in about.name
        evidence.fused_attention |= about.name.startswith("_scaled_dot_product")
        if isinstance(generator := given.kwargs.get("generator"), torch.Generator):
            self.on_generator(generator)
        for tensor in inputs:
            evidence.dtypes.add(tensor.dtype)
            evidence.devices.add(tensor.device.type)
        if about.name in ("copy", "_foreach_copy"):
            for target in _tensors(given.args[0]):
                if (parameter := self.subject.parameter_behind(target)) is not None:
                    evidence.history(parameter).copied_into = True
        if place.phase != FORWARD:
            return
        for module in set(place.modules) - evidence.ran:
            self.on_module(module)
        evidence.ran.update(place.modules)
        if about.name in _ROUTING:
            evidence.routers.update(place.modules[:1])
        for tensor in inputs:
            if tensor.requires_grad and (
                isinstance(tensor, torch.nn.Parameter) or self.subject.name_of(tensor) is not None
            ):
                history = evidence.history(fsdp.sharded_twin(tensor))
                history.used_at = history.used_at or place
                history.used_with_grad |= torch.is_grad_enabled() or place.function is not None
        cuts = about.name == "detach" and inputs[0].requires_grad and place.lines
        if cuts and "detach" in places.source_text(place.lines[0]):
            behind = places.leaves_from([inputs[0].grad_fn]) or list(inputs)
            evidence.detachments.append((self.site("aten.detach.default", place, inputs), behind))

    def _run(
        self,
        operation: Any,
        about: Description,
        given: Arguments,
        inputs: list[Tensor],
        place: Place,
    ) -> Any:
        if about.is_view:
            result = operation(*given.args, **given.kwargs)
            if all(torch_private.shares_memory(each, inputs[0]) for each in _tensors(result)):
                return result
        with torch_private.unobserved():
            for tensor in inputs:
                parameter = self.subject.parameter_behind(tensor)
                if parameter is not None and parameter not in self._read:
                    self._read.add(parameter)
                    reader = functools.partial(self.site, str(operation), place, inputs)
                    self.provenance.observe_parameter(Reading(inputs, reader), parameter)
            finish = self._checker.begin(operation, given)
            capture = reproducer.OperationCapture(operation, given) if self.capture else None
        if not about.is_view:
            result = operation(*given.args, **given.kwargs)
        if any(each.is_meta or host.is_wrapper(each) for each in _tensors(result)):
            return result

        @functools.cache
        def site() -> Site:
            made = self.site(str(operation), place, inputs)
            made.capture = capture and capture.completed()
            return made

        with torch_private.unobserved():
            verdict = finish(result)
            at_fault = verdict.mismatch is not None
            self._record(str(operation), verdict, site)
            self._follow(about, given, result, Reading(inputs, site, given.args, at_fault))
            self._note_result(about, given, result, site)
        self._progress.tick(f"{place.phase}, {self.evidence.checked.total():,} operations")
        return result

    def _record(self, name: str, verdict: Verdict, make_site: Callable[[], Site]) -> None:
        if (mismatch := verdict.mismatch) is not None:
            site = make_site()
            site.inputs = places.describe_tensors(mismatch.tensors)
            if site.capture:
                site.capture.mismatch = mismatch
            if site.place.phase == OPTIMIZER:
                site.parameters = self.subject.parameters_served_by(mismatch.tensors)
            elif site.place.phase == BACKWARD and name not in self.evidence.faults:
                site.parameters = places.leaves_from([torch_private.running_node()])
            self.evidence.add_fault(site, mismatch.description)
        if verdict.unverifiable and mismatch is None:
            self.evidence.skipped[name, verdict.unverifiable] += 1
        elif verdict.compared or mismatch:
            self.evidence.checked[name] += 1
        elif verdict.undetermined:
            self.evidence.skipped[name, UNDETERMINED] += 1

    def _follow(self, about: Description, given: Arguments, result: Any, reading: Reading) -> None:
        written = [tensor for key, tensor in given.tensors() if key in about.written]
        outputs = {id(each): each for each in (*written, *_tensors(result))}
        if about.rule is not None and about.rule.fills:
            reading = reading._replace(inputs=[x for key, x in given.tensors() if key != 0])
        elif about.name == "copy":
            reading = reading._replace(inputs=reading.inputs[1:])
        lists = [each for each in (*given.args, result) if isinstance(each, list)]
        shared = [each for each in given.args if isinstance(each, Tensor)]
        items = (
            {id(x): item for each in lists for item, x in enumerate(each)}
            if about.per_tensor
            else {}
        )
        for key, output in outputs.items():
            own = reading
            if key in items:
                mine = [each[items[key]] for each in lists if each and each is not result]
                own = reading._replace(inputs=_tensors([mine, shared]))
            self.provenance.observe(own, output, in_place=any(output is x for x in written))

    def _note_result(
        self, about: Description, given: Arguments, result: Any, site: Callable[[], Site]
    ) -> None:
        evidence = self.evidence
        if (labelled := _has_labels(about, given, result)) is not None:
            evidence.saw_labels |= labelled
            evidence.unlabelled = evidence.unlabelled or (None if labelled else site())
        if about.name == _UNSCALE:
            evidence.scales_loss = True
            if host.values(given.args[1]).any():
                self.on_overflow()
