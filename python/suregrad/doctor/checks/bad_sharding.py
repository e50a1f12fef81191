"""FSDP units, planned or made, would crash or train wrongly.

Observes:  which unit each module falls to, which weights are tied, and which modules read the
           weights of others. It runs no forward pass.
Concludes: `bad_sharding`, with a plan that works.
Excuses:   reading a weight from inside its own unit, or from a unit that stays gathered.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from suregrad._core.text import counted, listed
from suregrad.distributed import fsdp
from suregrad.doctor.checks import Check
from suregrad.doctor.checks.shared import weight_reads
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.report import ERROR, Finding, Report, owner_of
from suregrad.doctor.trace.inventory import ancestors

Unit = tuple[str, ...]  # the names of its modules
ROOT: Unit = ("",)
NOT_RUN = "the steps: they were not run, because the sharding is wrong"


class Problem(NamedTuple):
    message: str
    drop: Sequence[str] = ()  # the modules that a working plan leaves to the root
    parameters: Sequence[str] = ()
    module: str | None = None
    advice: str = ""


def _shown(unit: Unit) -> str:
    return "the root" if unit == ROOT else f"the unit {' + '.join(unit)}"


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


class _Layout:
    """Which unit each module falls to, when units are made from the innermost outwards."""

    def __init__(self, model: nn.Module, units: Sequence[Unit]) -> None:
        self._model = model
        self._unit_of = {name: unit for unit in units for name in unit}
        self.paths: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(name)

    def enclosing(self, *paths: str) -> list[str]:
        """The modules that head a unit and are, or hold, one of these. The innermost come first."""
        return [x for path in paths for x in (path, *ancestors(path)) if x and x in self._unit_of]

    def unit(self, module: nn.Module) -> Unit:
        """A module under two names is taken by the first unit that reaches it."""
        heads = self.enclosing(*self.paths[module])
        own = [name for name in heads if name in self.paths[module]]
        return self._unit_of[(own or heads)[0]] if heads else ROOT

    def _is_within(self, path: str, unit: Unit) -> bool:
        return unit == ROOT or any(name in unit for name in self.enclosing(path))

    def split_ties(self, ties: Sequence[Sequence[tuple[nn.Module, str]]]) -> Iterator[Problem]:
        for slots in ties:
            if len(units := list(dict.fromkeys(self.unit(module) for module, _ in slots))) > 1:
                paths = [self.paths[module][0] for module, _ in slots]
                names = [_joined(path, name) for path, (_, name) in zip(paths, slots, strict=True)]
                message = (
                    f"{listed(names)} are one tied weight, but lie in "
                    f"{listed(list(map(_shown, units)))}. "
                    "FSDP then raises, or trains separate copies of it."
                )
                advice = f" Or make one unit of {json.dumps(paths)}."
                yield Problem(message, self.enclosing(*paths), names, paths[-1], advice)

    def bad_reads(self, freed: set[Unit]) -> Iterator[Problem]:
        """`freed` holds the units that shard their weights again right after their forward."""
        for read in weight_reads.foreign_reads(self._model):
            unit, path = self.unit(read.owner), self.paths[read.owner][0]
            name, reader = _joined(path, read.parameter), read.reader or "The model's forward"
            if read.parameter == weight_reads.CALL:
                owners = (x for x in read.owner.modules() if list(x.parameters(recurse=False)))
                if unit != ROOT and path in unit and unit in map(self.unit, owners):
                    message = (
                        f"{reader} calls {name}() directly, which skips the hooks that gather "
                        f"{_shown(unit)}."
                    )
                    yield Problem(message, [path], module=path)
            elif read.stale:
                message = (
                    f"{reader} holds the parameter {name} itself, which FSDP replaces. It would go "
                    "on reading the old one."
                )
                advice = (
                    " But first make it hold the module, and read the weight from that in forward."
                )
                yield Problem(message, [], [name], read.reader, advice)
            elif unit in freed and not self._is_within(read.place, unit):
                message = (
                    f"{reader} reads {name} without owning it, and {_shown(unit)} has sharded it "
                    "again by then. Forward fails with a mixed Tensor and DTensor error."
                )
                yield Problem(message, self.enclosing(*self.paths[read.owner]), [name], read.reader)

    def shared_modules(self) -> Iterator[Problem]:
        """A module that two parents call is gathered only inside the unit that took it."""
        for module, paths in self.paths.items():
            unit, own = self.unit(module), [x for x, _ in module.named_parameters(recurse=False)]
            is_unit = any(path in unit for path in paths)
            if own and not is_unit and not all(self._is_within(path, unit) for path in paths):
                message = f"{listed(paths)} are one module, but only {_shown(unit)} gathers it."
                names = [_joined(paths[0], name) for name in own]
                yield Problem(message, self.enclosing(*paths), names, paths[0])


def _ties(model: nn.Module, origins: dict[tuple[nn.Module, str], Any]) -> list[Any]:
    """For each tied weight, its (module, name) pairs. `origins` tells what FSDP found tied."""
    slots = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots[origins.get((module, name), (id(parameter),))].append((module, name))
    return [each for each in slots.values() if len(each) > 1]


def _findings(
    model: nn.Module, units: list[Unit], ties: list[Any], freed: set[Unit], earlier: list[Problem]
) -> list[Finding]:
    """Each finding's fix is a working plan: `units`, less the modules that cause a problem."""

    def problems_of(plan: list[Unit], freed: set[Unit]) -> list[Problem]:
        layout = _Layout(model, plan)
        return [*layout.split_ties(ties), *layout.bad_reads(freed), *layout.shared_modules()]

    problems, working = [*earlier, *problems_of(units, freed)], units
    while drop := {x for each in problems_of(working, set(working)) for x in each.drop}:
        working = [kept for unit in working if (kept := tuple(x for x in unit if x not in drop))]
    working = sorted(working, key=lambda unit: -min(name.count(".") for name in unit))
    plan = json.dumps([unit[0] if len(unit) == 1 else unit for unit in working])
    fix = f"This plan works, with fully_shard on the whole model last: {plan}."
    return [
        Finding("bad_sharding", ERROR, message, fix + advice, list(names), module=module)
        for message, _, names, module, advice in problems
    ]


def _broken_ties(model: nn.Module) -> Iterator[Finding]:
    """A tie that the config declares, but that `to_empty` or `parallelize_module` has undone."""
    names, seen = {x: name for name, x in model.named_modules()}, set()
    for module in model.modules():
        declared = getattr(vars(module).get("config"), "tie_word_embeddings", False)
        if not declared or not getattr(module, "_tied_weights_keys", True):
            continue
        try:
            pair = module.get_input_embeddings(), module.get_output_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            continue
        weights = [
            dict(x.named_parameters(recurse=False)).get("weight") for x in pair if x in names
        ]
        if len(weights) < 2 or weights[0] is None or weights[1] is None or pair in seen:
            continue
        seen.add(pair)
        if weights[0] is not weights[1] and weights[0].shape == weights[1].shape:
            both = [_joined(names[x], "weight") for x in pair]
            message = (
                f"The config ties {both[0]} and {both[1]}, but they are two tensors now. They "
                "would train apart, and a saved model would lose one of them."
            )
            fix = (
                "Call model.tie_weights() after to_empty() or parallelize_module(), and keep both "
                "modules in the root or in one FSDP unit. If they are meant to differ, set "
                "config.tie_word_embeddings = False."
            )
            yield Finding("bad_sharding", ERROR, message, fix, both, module=names[pair[1]])


def plan_findings(model: nn.Module, units: list[Unit], earlier: list[Problem]) -> list[Finding]:
    """For a model that is not sharded yet. `earlier` problems are given the working plan too."""
    return [*_findings(model, units, _ties(model, {}), set(units), earlier), *_broken_ties(model)]


def live_findings(model: nn.Module) -> list[Finding]:
    """For the model as it is sharded now. It does not communicate with other ranks."""
    made = fsdp.units_in(model)
    if not made:
        return list(_broken_ties(model))
    names = {module: name for name, module in model.named_modules()}
    named = {unit: tuple(names[x] for x in unit.modules if x in names) for unit in made}
    roots = {unit for unit, paths in named.items() if _holds_all(model, paths[0])}
    units = [paths for unit, paths in named.items() if unit not in roots]
    origins = {
        (module, name): origin for unit in made for module, name, origin in unit.attributes()
    }
    earlier = []
    managed = {
        module for unit in fsdp.owners_of(model.modules()) for module, _, _ in unit.attributes()
    }
    unsharded = [
        _joined(names[module], name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
        and (module, name) not in origins
        and (module not in managed or roots)
    ]
    if unsharded:
        message = (
            f"{counted(len(unsharded), 'trainable parameter')}: in no FSDP unit, so their "
            "gradients are never reduced and each rank trains its own copy."
        )
        advice = " Add no parameter after that."
        earlier.append(Problem(message, (), unsharded, owner_of(unsharded), advice))
    freed = {paths for unit, paths in named.items() if unit.frees_after_forward}
    findings = _findings(model, units, _ties(model, origins), freed, earlier)
    split = {name for finding in findings for name in finding.parameters}
    return [*findings, *(x for x in _broken_ties(model) if not split.issuperset(x.parameters))]


def _holds_all(model: nn.Module, name: str) -> bool:
    """Whether only wrappers, such as torch.compile's, lie between the model and this module."""
    around = (model.get_submodule(each) for each in ancestors(name))
    return all(
        len(list(x.children())) == 1 and not list(x.parameters(recurse=False)) for x in around
    )


class BadSharding(Check):
    def before_steps(self, model: nn.Module, replicas: Replicas, report: Report) -> None:
        report.findings += live_findings(model)
