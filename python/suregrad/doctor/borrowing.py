"""Finds modules that read the weight of a module other than themselves, as a tied head does."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from suregrad.losses.heads import held, own_attributes

_METADATA = ("dtype", "device", "shape", "size", "ndim", "requires_grad")
# These read their layers' weights only on a path for inference, which FSDP's hooks turn off.
_FAST_PATHS = (nn.TransformerEncoderLayer.forward, nn.TransformerEncoder.forward)
CALL = "forward"  # in a parameter's place: the lender's forward is called without its hooks


class Loan(NamedTuple):
    reader: str  # the name of the module, or of the callable that it holds
    place: str  # the module within whose forward the reading happens
    lender: nn.Module
    parameter: str
    stale: bool = False  # it holds the Parameter object itself, which sharding replaces


@functools.cache
def _chains(code: Any) -> list[tuple[str, ...]]:
    """Each `name.a[0].b` in a function. A local variable stands for what it was last given."""
    chains: list[list[str]] = []
    aliases: dict[str, list[str]] = {}
    following, steps = False, list(dis.get_instructions(code))
    for each, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
        name = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            chains.append(list(aliases.get(name, [name])))
            following = True
        elif following and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(name)
        elif following and each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _subscripts(after):
            chains[-1].append(str(each.argval))
        elif each.opname == "STORE_FAST":
            aliases[name], following = chains[-1] if following else [""], False
        elif each.opname != "EXTENDED_ARG" and not _subscripts(each):
            following = False
    return [tuple(chain) for chain in chains]


def _subscripts(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _part(holder: Any, name: str) -> Any:
    if isinstance(holder, (nn.Sequential, nn.ModuleList, list, tuple)):
        place = int(name) if name.removeprefix("-").isdecimal() else len(holder)
        if -len(holder) <= place < len(holder):
            return holder[place]
    children = dict(holder.named_children()) if isinstance(holder, nn.Module) else {}
    return children.get(name, getattr(holder, "__dict__", {}).get(name))


def _read_by(function: Any, owner: Any, depth: int = 3) -> Iterator[tuple[nn.Module, str]]:
    """The parameters that a function names, itself or in the methods that it calls."""
    code = getattr(function := inspect.unwrap(function), "__code__", None)
    if code is None or not depth or function in _FAST_PATHS:
        return
    known = dict.fromkeys(code.co_varnames[:1], owner) if owner is not None else {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            known[name] = cell.cell_contents
        except ValueError:
            continue
    if "super" in code.co_names and isinstance(owner, known.get("__class__", ())):
        inherited = getattr(super(known["__class__"], owner), code.co_name, None)
        yield from _read_by(getattr(inherited, "__func__", None), owner, depth)
    for first, *path in _chains(code):
        holder = known.get(first)
        for name, following in itertools.zip_longest(path, path[1:]):
            method = getattr(type(holder), name, None)
            method = method.fget if isinstance(method, property) else method
            if not isinstance(holder, nn.Module):
                holder = _part(holder, name)
            elif name in dict(holder.named_parameters(recurse=False)):
                if following not in _METADATA:
                    yield holder, name
                break
            elif holder is not owner and name == CALL:
                yield holder, CALL
                break
            elif holder is owner and inspect.isfunction(method):
                yield from _read_by(method, owner, depth - 1)
                break
            else:
                holder = _part(holder, name)


def loans(model: nn.Module) -> list[Loan]:
    holders = {
        id(parameter): (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    found = []
    for place, module in model.named_modules():
        forward = inspect.unwrap(type(module).forward)
        found += [Loan(place, place, *each) for each in _read_by(forward, module)]
        mentioned = getattr(getattr(forward, "__code__", None), "co_names", ())
        for name, value in own_attributes(module).items():
            path = f"{place}.{name}".lstrip(".")
            if inspect.isfunction(value):
                found += [Loan(path, place, *each) for each in _read_by(value, None)]
            elif callable(value) and not isinstance(value, (nn.Module, type)):
                found += [
                    Loan(path, place, *each) for each in _read_by(type(value).__call__, value)
                ]
            for kept in held(value) if name in mentioned else ():
                if id(kept) in holders:
                    found.append(Loan(place, place, *holders[id(kept)], stale=True))
                elif isinstance(kept, nn.Module):
                    own = dict(kept.named_parameters(recurse=False))
                    found += [Loan(place, place, kept, each) for each in own if each in mentioned]
    modules = set(model.modules())
    foreign = (
        x
        for x in found
        if x.lender in modules and (x.stale or x.lender is not model.get_submodule(x.place))
    )
    return list(dict.fromkeys(foreign))
