"""Finds modules that read the weight of a module other than themselves, as a tied head does."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from suregrad._core.bytecode import chains_in, part_of
from suregrad.losses.head_parts import held, own_attributes

_METADATA = ("dtype", "device", "shape", "size", "ndim", "requires_grad")
# These read their layers' weights only on a path for inference, which FSDP's hooks turn off.
_FAST_PATHS = (nn.TransformerEncoderLayer.forward, nn.TransformerEncoder.forward)
CALL = "forward"  # as WeightRead.parameter: the owner's forward is called without its hooks


class WeightRead(NamedTuple):
    reader: str  # the name of the module, or of the callable that it holds
    place: str  # the module within whose forward the reading happens
    owner: nn.Module  # the module whose parameter is read
    parameter: str
    stale: bool = False  # it holds the Parameter object itself, which sharding replaces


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
    for first, *path in chains_in(code):
        holder = known.get(first)
        for name, following in itertools.zip_longest(path, path[1:]):
            method = getattr(type(holder), name, None)
            method = method.fget if isinstance(method, property) else method
            if not isinstance(holder, nn.Module):
                holder = part_of(holder, name)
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
                holder = part_of(holder, name)


def foreign_reads(model: nn.Module) -> list[WeightRead]:
    """Found in the bytecode of each forward, and of the callables that its module holds."""
    holders = {
        id(parameter): (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    found = []
    for place, module in model.named_modules():
        forward = inspect.unwrap(type(module).forward)
        found += [WeightRead(place, place, *each) for each in _read_by(forward, module)]
        mentioned = getattr(getattr(forward, "__code__", None), "co_names", ())
        for name, value in own_attributes(module).items():
            path = f"{place}.{name}".lstrip(".")
            if inspect.isfunction(value):
                found += [WeightRead(path, place, *each) for each in _read_by(value, None)]
            elif callable(value) and not isinstance(value, (nn.Module, type)):
                found += [
                    WeightRead(path, place, *each) for each in _read_by(type(value).__call__, value)
                ]
            for kept in held(value) if name in mentioned else ():
                if id(kept) in holders:
                    found.append(WeightRead(place, place, *holders[id(kept)], stale=True))
                elif isinstance(kept, nn.Module):
                    own = dict(kept.named_parameters(recurse=False))
                    found += [
                        WeightRead(place, place, kept, each) for each in own if each in mentioned
                    ]
    modules = set(model.modules())
    foreign = (
        x
        for x in found
        if x.owner in modules and (x.stale or x.owner is not model.get_submodule(x.place))
    )
    return list(dict.fromkeys(foreign))
