"""`check_sharding`: whether FSDP units, planned or made, will train a model properly."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from suregrad.distributed import fsdp, world
from suregrad.doctor import borrowing, replicas
from suregrad.doctor.branches import ancestors
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.subject import check_model, owner_of
from suregrad.text import counted, listed

Unit = tuple[str, ...]  # the names of its modules
ROOT: Unit = ("",)


class _Problem(NamedTuple):
    message: str
    drop: Sequence[str]  # the modules that a working plan leaves to the root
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

    def enclosing(self, path: str) -> list[str]:
        """The modules around it that head a unit, itself included, the innermost first."""
        return [name for name in (path, *ancestors(path)) if name and name in self._unit_of]

    def unit(self, module: nn.Module) -> Unit:
        """A module under two names is taken by the first unit that reaches it."""
        heads = [name for path in self.paths[module] for name in self.enclosing(path)]
        own = [name for name in heads if name in self.paths[module]]
        return self._unit_of[(own or heads)[0]] if heads else ROOT

    def _is_within(self, path: str, unit: Unit) -> bool:
        return unit == ROOT or any(name in unit for name in self.enclosing(path))

    def split_ties(self, ties: Sequence[Sequence[tuple[nn.Module, str]]]) -> Iterator[_Problem]:
        for slots in ties:
            if len(units := list(dict.fromkeys(self.unit(module) for module, _ in slots))) > 1:
                paths = [self.paths[module][0] for module, _ in slots]
                names = [_joined(path, name) for path, (_, name) in zip(paths, slots, strict=True)]
                message = (
                    f"{listed(names)} are one tied weight, but lie in "
                    f"{listed(list(map(_shown, units)))}. "
                    "FSDP then raises, or trains separate copies of it."
                )
                drop = [name for path in paths for name in self.enclosing(path)]
                yield _Problem(
                    message, drop, names, paths[-1], f" Or make one unit of {json.dumps(paths)}."
                )

    def bad_loans(self, freed: set[Unit]) -> Iterator[_Problem]:
        for loan in borrowing.loans(self._model):
            unit, path = self.unit(loan.lender), self.paths[loan.lender][0]
            name, reader = _joined(path, loan.parameter), loan.reader or "The model's forward"
            if loan.parameter == borrowing.CALL:
                owners = (x for x in loan.lender.modules() if list(x.parameters(recurse=False)))
                if unit != ROOT and path in unit and unit in map(self.unit, owners):
                    message = (
                        f"{reader} calls {name}() directly, which skips the hooks that gather "
                        f"{_shown(unit)}."
                    )
                    yield _Problem(message, [path], module=path)
            elif loan.stale:
                message = (
                    f"{reader} holds the parameter {name} itself, which FSDP replaces. It would go "
                    "on reading the old one."
                )
                advice = (
                    " But first make it hold the module, and read the weight from that in forward."
                )
                yield _Problem(message, [], [name], loan.reader, advice)
            elif unit in freed and not self._is_within(loan.place, unit):
                message = (
                    f"{reader} reads {name} without owning it, and {_shown(unit)} has sharded it "
                    "again by then. Forward fails with a mixed Tensor and DTensor error."
                )
                drop = [x for each in self.paths[loan.lender] for x in self.enclosing(each)]
                yield _Problem(message, drop, [name], loan.reader)

    def shared_modules(self) -> Iterator[_Problem]:
        """A module that two parents call is gathered only inside the unit that took it."""
        for module, paths in self.paths.items():
            unit, own = self.unit(module), [x for x, _ in module.named_parameters(recurse=False)]
            is_unit = any(path in unit for path in paths)
            if own and not is_unit and not all(self._is_within(path, unit) for path in paths):
                message = f"{listed(paths)} are one module, but only {_shown(unit)} gathers it."
                drop = [name for path in paths for name in self.enclosing(path)]
                yield _Problem(message, drop, [_joined(paths[0], name) for name in own], paths[0])


def _parsed(plan: Any) -> list[Unit]:
    if isinstance(plan, str) or not isinstance(plan, Sequence):
        raise TypeError(f"plan is a {type(plan).__name__}, but must be a list of FSDP units.")
    units = [(each,) if isinstance(each, str) else each for each in plan]
    for unit in units:
        if not isinstance(unit, Sequence) or not unit or not all(isinstance(x, str) for x in unit):
            raise TypeError(
                f"plan holds {unit!r}, but a unit is a module's name or a list of names."
            )
    return [tuple(unit) for unit in units if tuple(unit) != ROOT]


def _bad_names(model: nn.Module, units: list[Unit]) -> tuple[list[_Problem], list[Unit]]:
    """And the plan without them, or with what was probably meant."""
    modules = {name: x for name, x in model.named_modules(remove_duplicate=False) if name}
    problems, mended, seen = [], [], dict[nn.Module, str]()
    for unit in units:
        kept = []
        for name in unit:
            parent, _, last = name.rpartition(".")
            held = vars(modules.get(parent, model)).get(last)
            if name not in modules and callable(held):
                message = (
                    f"{name} is a {type(held).__name__}, not a module, so FSDP cannot shard it."
                )
                problems.append(_Problem(message, (), module=name))
                continue
            if name not in modules:
                ends = [each for each in modules if each.endswith(f".{name}")]
                nearest = (ends[:1] or difflib.get_close_matches(name, modules, 1, 0.5))[:1]
                hint = "".join(f" Did you mean {each!r}?" for each in nearest)
                problems.append(
                    _Problem(f"The model has no module {name!r}.{hint}", (), module=name)
                )
                if not nearest or any(nearest[0] in each for each in units):
                    continue
                name = nearest[0]
            if (module := modules[name]) in seen:
                alias = f", once as {seen[module]}" if seen[module] != name else ""
                message = f"{name} is in the plan twice{alias}. FSDP shards a module only once."
                problems.append(_Problem(message, (), module=name))
            elif type(module).forward is nn.Module.forward:
                message = (
                    f"{name} is a {type(module).__name__} with no forward, so it would never be "
                    "gathered."
                )
                problems.append(_Problem(message, (), module=name))
            else:
                seen[module] = name
                kept.append(name)
        if kept:
            mended.append(tuple(kept))
    return problems, mended


def _ties(model: nn.Module, origins: dict[tuple[nn.Module, str], Any]) -> list[Any]:
    slots = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots[origins.get((module, name), (id(parameter),))].append((module, name))
    return [each for each in slots.values() if len(each) > 1]


def _findings(
    model: nn.Module, units: list[Unit], ties: list[Any], freed: set[Unit], earlier: list[_Problem]
) -> list[Finding]:
    def problems_of(plan: list[Unit], freed: set[Unit]) -> list[_Problem]:
        layout = _Layout(model, plan)
        return [*layout.split_ties(ties), *layout.bad_loans(freed), *layout.shared_modules()]

    problems, working = [*earlier, *problems_of(units, freed)], units
    while drop := {x for each in problems_of(working, set(working)) for x in each.drop}:
        working = [kept for unit in working if (kept := tuple(x for x in unit if x not in drop))]
    working = sorted(working, key=lambda unit: -min(name.count(".") for name in unit))
    plan = json.dumps([unit[0] if len(unit) == 1 else unit for unit in working])
    fix = f"This plan works, with fully_shard on the whole model last: {plan}."
    return [
        Finding(
            "bad_sharding", ERROR, x.message, fix + x.advice, list(x.parameters), module=x.module
        )
        for x in problems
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


def live_findings(model: nn.Module) -> list[Finding]:
    """Of the model as it is now. This needs no other rank."""
    made = fsdp.units_in(model)
    if not made:
        return list(_broken_ties(model))
    names = {module: name for name, module in model.named_modules()}
    named = {unit: tuple(names[x] for x in unit.modules if x in names) for unit in made}
    roots = {unit for unit, paths in named.items() if _holds_all(model, paths[0])}
    units = [paths for unit, paths in named.items() if unit not in roots]
    origins = {(module, name): origin for unit in made for module, name, origin in unit.slots()}
    earlier = []
    managed = {module for unit in fsdp.owners_of(model.modules()) for module, _, _ in unit.slots()}
    loose = [
        _joined(names[module], name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
        and (module, name) not in origins
        and (module not in managed or roots)
    ]
    if loose:
        message = (
            f"{counted(len(loose), 'trainable parameter')}: in no FSDP unit, so their gradients "
            "are never reduced and each rank trains its own copy."
        )
        earlier.append(
            _Problem(message, (), loose, owner_of(loose), " Add no parameter after that.")
        )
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


def check_sharding(model: nn.Module, plan: Sequence[str | Sequence[str]] | None = None) -> Report:
    """Finds FSDP units that would crash or train wrongly. Each finding gives a plan that works.

    Args:
        plan: Before sharding, the units that you mean to make: each is a module's name, or a list
            of names. The root is implied. With no plan, the model is checked as it is sharded now,
            and every rank must make the call.
    """
    check_model(model)
    report = Report(verified={"parameter": len(list(model.parameters()))})
    if plan is not None:
        if fsdp.units_in(model):
            raise ValueError(
                "The model is sharded already. Leave the plan out to check it as it is."
            )
        problems, units = _bad_names(model, _parsed(plan))
        report.findings = _findings(model, units, _ties(model, {}), set(units), problems)
        report.findings += _broken_ties(model)
        report.verified["unit"] = len(units) + 1
        return report
    report.findings = live_findings(model)
    if (copies := replicas.Replicas(model)).exist:
        copies.note_weights()
        copies.conclude(report)
    elif world.is_distributed() and not fsdp.owners_of(model.modules()):
        message = "Neither DDP nor FSDP wraps the model, so nothing reduces its gradients."
        fix = "Nothing, if you reduce them yourself. Otherwise call fully_shard(model)."
        report.findings.append(Finding("bad_sharding", WARNING, message, fix))
    return report
