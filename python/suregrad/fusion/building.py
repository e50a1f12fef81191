"""Runs a call on real logits, where no handler takes it: on a small part, or on all of them."""

from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion import autograd, engines
from suregrad.fusion.calls import Call
from suregrad.fusion.graph import PLACEHOLDER_ATTRIBUTES, DependOn, Graph, Node, Placeholder


def deferred_in(call: Call) -> list[Placeholder]:
    return [each for each in call.tensors() if isinstance(each, Placeholder)]


def gradient_is_unchanged(logits: Placeholder) -> bool:
    """False once a custom Function has returned the logits, as its backward must not be skipped."""
    if logits.grad_fn is None:
        return not logits.made_in_function
    node = logits.node
    if logits.made_in_function and node.engine_visit is None and engines.adopt(logits.grad_fn):
        with torch.enable_grad():
            node.engine_visit = DependOn.apply(node.expression.empty(), logits)
    return autograd.is_own_node(logits) or (
        node.engine_visit is not None and engines.adopt(logits.grad_fn)
    )


def entered_checkpoint(logits: Placeholder) -> bool:
    """Whether an activation checkpoint is running that was given the logits from outside.

    They are then built at once. A checkpoint must save the same tensors when backward runs it
    again, and by that time something else may have built them.
    """
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return False
    return torch_private.running_checkpoint() not in (None, logits.node.graph.checkpoint())


# ---- A part --------------------------------------------------------------------------------------


def is_part(logits: Placeholder, small: bool) -> bool:
    """Whether it is at most half of the head's output, and if `small`, cheap to keep as well.

    Autograd keeps what it is given, so with gradients on the earlier parts count too.
    """
    expr, graph = logits.node.expression, logits.node.graph
    if small and not graph.numel:  # a rank without rows defers what the others do
        return False
    count = expr.meta.numel() + (graph.numel_kept if torch.is_grad_enabled() else 0)
    if expr.row_dim is None and expr.meta.numel() <= graph.numel:
        return True
    cheap = 4 * count * expr.meta.element_size() <= expr.memory_budget
    return 2 * count <= graph.numel and (cheap or not small)


def _values(logits: Placeholder) -> Tensor:
    node = logits.node
    node.count()
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return node.values()
    node.graph.numel_kept += logits.numel()
    read = Call(torch.clone, (logits,), {})
    return autograd.with_bypass(node.expression.values(), read, [node.graph])  # type: ignore[no-any-return]


def run_on_part(call: Call, parts: list[Placeholder], run: Any = Call.run) -> Any:
    """Runs a call that does not write, with real tensors for `parts`.

    None if the result is a view, as a write to that would have to reach the logits.
    """
    values = {id(each): _values(each) for each in {id(x): x for x in parts}.values()}
    versions = [torch_private.version(each) for each in values.values()]
    result = run(call.mapped(Placeholder, lambda x: values.get(id(x), x)))
    if versions != [torch_private.version(each) for each in values.values()]:
        raise RuntimeError(
            f"{call.name} wrote to a part of deferred logits. Pass it a clone, or unfuse()."
        )
    tensors = [x for x in torch_private.leaves(result) if type(x) is Tensor and not x.is_sparse]
    is_view = any(torch_private.shares_memory(a, b) for a in tensors for b in values.values())
    return None if is_view else result


# ---- All of them ---------------------------------------------------------------------------------


def note_building(node: Node, cause: str) -> None:
    """Warns if the logits are being trained on."""
    graph, in_function = node.graph, torch_private.in_function_forward()
    if not graph.built:
        training = torch.is_grad_enabled() or in_function
        where = ", in a custom Function," if in_function else ""
        graph.note_building(cause, node.expression.meta.shape, training=training, where=where)


def _turn_real(graph: Graph) -> None:
    """Turns each deferred tensor of a built graph into its real one, within the same Python object.

    Every variable that held the deferred logits thus holds the real ones.
    """
    for node in list(graph.nodes()):
        if isinstance(logits := node.deferred(), Placeholder):
            real, node.real, node.deferred = node.real, None, lambda: None
            if logits.made_in_function or not gradient_is_unchanged(logits):
                with node.state._replace(grad=True).restored():
                    real = autograd.WithValues.apply(logits, [real])
            for name in PLACEHOLDER_ATTRIBUTES:
                vars(logits).pop(name, None)
            # After the swap `real` is the deferred tensor, which a custom Function may have saved.
            vars(real)["node"] = node
            torch_private.swap_tensors(logits, real)


def _run_beside(call: Call, cause: str) -> Any:
    """For logits whose own gradient is wanted. They stay deferred, as their hooks are on them."""
    if call.writes() or any(each.later_writes for each in deferred_in(call)):
        raise RuntimeError(
            f"{cause} cannot follow a write to deferred logits whose gradient was asked for after "
            "the loss. Call logits.retain_grad() before computing the loss, or unfuse() the model."
        )

    def real(logits: Placeholder) -> Tensor:
        return autograd.WithValues.apply(logits, [logits.node.values().clone()])  # type: ignore[no-any-return]

    return call.mapped(Placeholder, real).run()


def run_on_real(call: Call, cause: str) -> Any:
    """Builds the logits. `cause` is the name of the user's own call."""
    deferred = deferred_in(call)
    graphs = {logits.node.graph for logits in deferred}
    if any(graph.gradient_wanted for graph in graphs):
        return _run_beside(call, cause)
    for logits in deferred:
        note_building(logits.node, cause + ", in a checkpoint," * entered_checkpoint(logits))
        logits.node.graph.build()
    if not torch_private.in_function_forward():
        for graph in graphs:
            _turn_real(graph)
        return call.run()
    # Autograd has recorded the deferred tensors as the custom Function's inputs, and will look at
    # them again when its forward returns. So they stay as they are, and only this call gets the
    # real ones.
    for graph in graphs:
        graph.gradient_bypasses_logits = True
    deferred_by_real = {id(logits.node.real): logits for logits in deferred}
    result = call.mapped(Placeholder, lambda x: x.node.real).run()
    return deferred_by_real.get(id(result), result)


def ask_for_gradient(call: Call, wanted: list[Placeholder]) -> Any:
    """For `retain_grad`, a hook or `autograd.grad`, on logits whose gradient is `wanted`.

    Before any loss, the logits are simply built. Afterwards, backward is sent through them.
    """
    if not any(each.node.graph.gradient_bypasses_logits for each in wanted):
        return run_on_real(call, call.name)
    for logits in wanted:
        graph = logits.node.graph
        if graph.built or logits.later_writes:
            raise RuntimeError(
                f"{call.name} asks for the gradient of logits that the fused loss never built. "
                "Call logits.retain_grad() before computing the loss from them, or unfuse()."
            )
        if not graph.gradient_wanted:
            graph.note_building(call.name, logits.shape, training=True)
        graph.gradient_wanted = True
    return call.run()
