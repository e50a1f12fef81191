"""Runs a handler, and turns the expressions that it returns into tensors of deferred logits."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion import autograd
from suregrad.fusion.building import deferred_in
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.graph import Graph, Node, Placeholder
from suregrad.fusion.handlers.registry import Written


def _graph_of(deferred: list[Placeholder]) -> Graph:
    graph = deferred[0].node.graph
    for each in deferred[1:]:
        graph.merge(each.node.graph)
    return graph


def _overwrite(logits: Placeholder, new: Placeholder) -> None:
    """Gives `logits` the new values. Other views of its memory now have to be built to be read."""
    old, node = logits.node, new.node
    for each in node.graph.nodes():
        other = each.deferred()
        shares = torch_private.shares_memory(each.expression.meta, old.expression.meta)
        if shares and isinstance(other, Placeholder) and each not in (old, node):
            autograd.note_write(other, new)
    if not logits.is_inference():  # so that autograd objects, as usual, if it has saved the tensor
        torch.autograd.graph.increment_version(logits)
    torch_private.swap_tensors(logits, new)
    logits.node, new.node, logits.made_in_function = node, old, False
    node.deferred, old.deferred = weakref.ref(logits), lambda: None


def run_handler(call: Call, handler: Callable[[Call], Any]) -> Any:
    """What the user's call returns, in a tuple of one. None if the handler declines."""
    deferred = deferred_in(call)
    result = handler(call.mapped(Placeholder, lambda logits: logits.node.expression))
    if result is None:
        return None
    if result is deferred[0].node.expression:
        return (deferred[0],)
    recorded = call.mapped(Placeholder, lambda logits: logits.node)

    def tensor(expr: Expression, output: int | None = None) -> Any:
        node = Node(_graph_of(deferred), expr, recorded, output)
        return autograd.defer(type(deferred[0]), node, call.tensors())

    if isinstance(result, Written):
        _overwrite(call.args[0], tensor(result.expression))
        return (None if call.name == "__setitem__" else call.args[0],)
    if isinstance(result, Expression):
        return (tensor(result),)
    if any(isinstance(each, Tensor) for each in torch_private.leaves(result)):
        for each in deferred:
            each.node.count()
        result = autograd.with_bypass(result, call, list({x.node.graph for x in deferred}))
    if type(result) in (tuple, list):
        made = (tensor(x, n) if isinstance(x, Expression) else x for n, x in enumerate(result))
        result = type(result)(made)
    return (result,)
