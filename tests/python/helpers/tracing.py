"""Counts what a tiled backend really dispatches and allocates, on meta tensors of any size."""

import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from suregrad.backends import devices, planner
from suregrad.backends.gpu import runtime
from suregrad.backends.interface import Coefficients, Wanted
from suregrad.backends.planner import job as jobs
from suregrad.backends.planner.schedule import IN_BACKWARD
from suregrad.losses import passes

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
_PICKS = {aten.gather, aten.index_select, aten.index}  # they read only as much as they give
_PUTS = {aten.scatter_, aten.index_put_}  # they leave most of their first argument alone
_OVERWRITES = {aten.copy_, aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like, aten.full_like}
_OVERWRITES |= {aten.new_zeros}


def _tensors(*trees):
    return [x for x in pytree.tree_leaves(trees) if isinstance(x, torch.Tensor) and x.is_meta]


def _bytes(tensors):
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.multiply_adds = self.matrix_products = self.launches = self.bytes_moved = 0
        self.kernels = []
        self.allocated = self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, kind = keywords or {}, operation.overloadpacket
        out = keywords.get("out")
        result = operation(*arguments, **keywords) if out is None else out
        given, made = _tensors(arguments), _tensors(result)
        known = {id(x.untyped_storage()) for x in (*given, *_tensors(out))}
        fresh = [x for x in made if id(x.untyped_storage()) not in known]
        for tensor in fresh:
            self._allocate(tensor.untyped_storage())
        if not made or kind in _ALLOCATIONS or not (fresh or operation._schema.is_mutable):
            return result
        self.launches += 1
        if kind in _PRODUCTS:
            left, right = given[-2:]
            self.matrix_products += 1
            self.multiply_adds += left.numel() * right.shape[1]
        elif kind in _PICKS:
            self.bytes_moved += 2 * _bytes(made)
        elif kind in _PUTS:
            self.bytes_moved += 2 * _bytes(given[1:])
        else:
            read = {id(x): x for x in given[kind in _OVERWRITES :]}
            self.bytes_moved += _bytes([*read.values(), *made])
        return result

    def _allocate(self, storage):
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.allocated -= size

    def launch(self, device, name, rows, arguments):
        """scale_rows is taken to move nothing, as it does for factors of 1."""
        self.launches += 1
        self.kernels.append(name)
        if name != "scale_rows":
            self.bytes_moved += rows * _bytes(_tensors(arguments[0], arguments[12]))


def traced(head, request, monkeypatch, live=None):
    """Runs forward and backward as on an accelerator. Returns the plan, and what was done."""
    trace = Trace()
    monkeypatch.setitem(runtime.LAUNCHERS, "meta", trace.launch)
    monkeypatch.setattr(devices, "multiplies_16_bits", lambda device, dtype: True)
    monkeypatch.setattr(devices, "accumulates_16_bits", lambda device, dtype: True)
    job = passes.job_of(head, request, head.memory_budget)
    job = job._replace(live=live or request.tokens, has_offset=False)
    plan = planner.plan(job)

    labels = torch.empty(request.tokens, dtype=torch.int64, device="meta")
    shares = torch.empty(request.tokens, device="meta")
    wanted = Wanted(smooth=request.needs_logits == jobs.ALWAYS)
    coefficients = Coefficients(nll=shares, smooth=shares if wanted.smooth else None)
    with trace:
        _, state, _ = passes.forward(head, request, job, labels, wanted, coefficients)
        if plan.schedule == IN_BACKWARD:
            passes.backward(head, request.needs, state, coefficients)
    trained = [x for x, needed in zip(head.operands, request.needs, strict=True) if needed]
    trace.peak -= _bytes(trained)
    return plan, trace
