"""`check_sharding`: whether FSDP units, planned or made, will train a model properly."""

import difflib
from collections.abc import Sequence
from typing import Any

from torch import nn

from suregrad.distributed import fsdp, world
from suregrad.doctor.arguments import require_model
from suregrad.doctor.checks.bad_sharding import ROOT, Problem, Unit, live_findings, plan_findings
from suregrad.doctor.checks.ranks_disagree import RanksDisagree
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.report import WARNING, Finding, Report

_TIES_UNKNOWN = (
    "weight ties across FSDP units: this torch does not record which weights were tied. Call "
    "check_sharding(model, plan) before sharding."
)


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


def _bad_names(model: nn.Module, units: list[Unit]) -> tuple[list[Problem], list[Unit]]:
    """Returns the problems, and the plan with each bad name dropped or corrected."""
    modules = {name: x for name, x in model.named_modules(remove_duplicate=False) if name}
    problems, mended, seen = [], [], dict[nn.Module, str]()

    def reject(name: str, message: str) -> None:
        problems.append(Problem(message, module=name))

    for unit in units:
        kept = []
        for name in unit:
            parent, _, last = name.rpartition(".")
            held = vars(modules.get(parent, model)).get(last)
            if name not in modules and callable(held):
                what = f"a {type(held).__name__}, not a module"
                reject(name, f"{name} is {what}, so FSDP cannot shard it.")
                continue
            if name not in modules:
                ends = [each for each in modules if each.endswith(f".{name}")]
                nearest = (ends[:1] or difflib.get_close_matches(name, modules, 1, 0.5))[:1]
                hint = "".join(f" Did you mean {each!r}?" for each in nearest)
                reject(name, f"The model has no module {name!r}.{hint}")
                if not nearest or any(nearest[0] in each for each in units):
                    continue
                name = nearest[0]
            if (module := modules[name]) in seen:
                alias = f", once as {seen[module]}" if seen[module] != name else ""
                reject(name, f"{name} is in the plan twice{alias}. FSDP shards a module only once.")
            elif type(module).forward is nn.Module.forward:
                what = f"a {type(module).__name__} with no forward"
                reject(name, f"{name} is {what}, so it would never be gathered.")
            else:
                seen[module] = name
                kept.append(name)
        if kept:
            mended.append(tuple(kept))
    return problems, mended


def check_sharding(model: nn.Module, plan: Sequence[str | Sequence[str]] | None = None) -> Report:
    """Finds FSDP units that would crash or train wrongly. Each finding gives a plan that works.

    Args:
        plan: Before sharding, the units that you mean to make: each is a module's name, or a list
            of names. The root is implied. With no plan, the model is checked as it is sharded now,
            and every rank must make the call.
    """
    require_model(model)
    report = Report(verified={"parameter": len(list(model.parameters()))})
    if plan is not None:
        if fsdp.units_in(model):
            raise ValueError(
                "The model is sharded already. Leave the plan out to check it as it is."
            )
        problems, units = _bad_names(model, _parsed(plan))
        report.findings = plan_findings(model, units, problems)
        report.verified["unit"] = len(units) + 1
        return report
    replicas = Replicas(model)
    with replicas.in_step():
        report.findings = live_findings(model)
        if not all(unit.records_ties for unit in fsdp.units_in(model)):
            report.unchecked.append(_TIES_UNKNOWN)
        replicas.reshard()
        comparison = RanksDisagree()
        comparison.before_steps(model, replicas, report)
        comparison.finish(report)
    if not replicas.exist and world.is_distributed() and not fsdp.owners_of(model.modules()):
        message = "Neither DDP nor FSDP wraps the model, so nothing reduces its gradients."
        fix = "Nothing, if you reduce them yourself. Otherwise call fully_shard(model)."
        report.findings.append(Finding("bad_sharding", WARNING, message, fix))
    return report
