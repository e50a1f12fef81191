"""The tensor that stands for deferred logits. It has no storage, so it has no contents to leak."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad import torch_private
from suregrad.distributed import fsdp
from suregrad.errors import LogitsMaterializedWarning
from suregrad.fusion import arithmetic, graph, reductions, views  # noqa: F401 (fill HANDLERS)
from suregrad.fusion.calls import HANDLERS, Call, blank, functions
from suregrad.fusion.recipe import Family, Recipe
from suregrad.fusion.source import Settings
from suregrad.losses.functional import DeferredLogits, cross_entropy

_METADATA = {
    *functions("shape size dim ndim ndimension numel nelement __len__ stride storage_offset"),
    *functions("dtype device layout is_contiguous is_floating_point is_complex element_size"),
    *functions("is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_nested is_quantized is_mkldnn"),
    *functions("requires_grad grad_fn grad is_leaf output_nr retains_grad is_inference get_device"),
    *functions("itemsize nbytes names is_conj is_neg _is_view _version _base __hash__"),
    *functions("_backward_hooks"),
    Tensor._backward_hooks.__set__,  # type: ignore[union-attr]
}
_FACTORIES = set(functions("new_zeros new_ones new_full new_empty new_tensor"))
_CASTS = set(functions("to type_as"))
_COMMUTATIVE = set(functions("mul __mul__ add __add__"))
_WANT_GRADIENTS = {*functions("register_hook retain_grad"), torch.autograd.grad}
_ONLY_READ = set(functions("clone exp softmax topk max mul __mul__ sub __sub__ tolist __repr__"))
_CLONE = set(functions("clone"))
_LIBRARIES = "torch.", "suregrad."


class _StrictError(LogitsMaterializedWarning, RuntimeError):
    """Caught as the warning, as under an "error" filter, or as a RuntimeError."""


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    return f".{function.__self__.__name__}" if name in ("__get__", "__set__") else name


def report_building(settings: Settings, cause: str, shape: Sequence[int]) -> None:
    message = (
        f"{cause} needs the real logits, {list(shape)}, so suregrad builds them. The values are "
        "right, but the memory and time that fuse() saves are lost."
    )
    if settings.strict:
        raise _StrictError(f"{message} This is an error because of strict=True.")
    frame, level = sys._getframe(), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LogitsMaterializedWarning, stacklevel=level)


def _report(recipe: Recipe, cause: str) -> None:
    family = recipe.family
    in_function = torch_private.in_function_forward()
    if family.trains and not family.built and (torch.is_grad_enabled() or in_function):
        if in_function:
            cause += ", in a custom Function,"
        report_building(family.settings, cause, recipe.twin.shape)


def _own_node(tensor: "Placeholder") -> bool:
    """False once a foreign Function has made the placeholder its own output."""
    node = tensor.grad_fn
    if node is None:
        return not tensor.awaits_node
    return getattr(node, "recipe", None) is tensor.recipe or tensor.passed_ddp


def _in_checkpoint(tensor: "Placeholder") -> bool:
    """Whether a checkpoint uses logits from outside it.

    It must save the same tensors when it runs again, and by then they may have been built.
    """
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return torch_private.running_checkpoint() not in (None, tensor.recipe.family.checkpoint())


def _turn_real(family: Family) -> None:
    """Each live placeholder becomes its real tensor, so that every reference to it is one too."""
    for recipe in list(family.recipes()):
        if isinstance(tensor := recipe.placeholder(), Placeholder):
            real, recipe.real = recipe.real, None
            if tensor.passed_ddp or not _own_node(tensor):
                with recipe.mode._replace(grad=True).resumed():
                    real = graph.Filled.apply(tensor, [real])
            for name in ("recipe", "awaits_node", "passed_ddp"):
                vars(tensor).pop(name, None)
            vars(real)["recipe"] = recipe  # a foreign Function may still hold the old tensor
            torch_private.become(tensor, real)


def _peek(function: Any, args: Any, kwargs: Any, found: list["Placeholder"]) -> Any:
    """With gradients off, a call that only reads a part of the logits builds only that part."""
    if torch.is_grad_enabled() or function not in _ONLY_READ or "out" in kwargs:
        return None
    if any(2 * each.recipe.twin.numel() > each.recipe.family.size for each in found):
        return None
    args, kwargs = torch_private.mapped(Placeholder, lambda x: x.recipe.peek(), (args, kwargs))
    return function(*args, **kwargs)


def _with_real(function: Any, args: Any, kwargs: Any, found: list["Placeholder"]) -> Any:
    inputs = torch_private.leaves(kwargs.get("inputs"))  # as backward takes them
    for each in found:
        wants_gradient = function in _WANT_GRADIENTS or any(each is x for x in inputs)
        if wants_gradient and each.recipe.family.bypassed:
            raise RuntimeError(
                f"{_name_of(function)} asks for the gradient of logits that the fused loss never "
                "built. Call logits.retain_grad() before computing the loss from them, or unfuse()."
            )
        where = ", in a checkpoint," if _in_checkpoint(each) else ""
        _report(each.recipe, _name_of(function) + where)
        each.recipe.family.build()
    if torch_private.in_function_forward():
        # Autograd has taken the placeholders' edges already, and will look at them again.
        originals = {id(each.recipe.real): each for each in found}
        for each in found:
            each.recipe.family.bypassed = True
        args, kwargs = torch_private.mapped(Placeholder, lambda x: x.recipe.real, (args, kwargs))
        result = function(*args, **kwargs)
        return originals.get(id(result), result)
    for family in {each.recipe.family for each in found}:
        _turn_real(family)
    return function(*args, **kwargs)


def _deferred(function: Any, args: Any, kwargs: Any) -> Any:
    """The result of a call that needs no real logits, or None."""
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
    if function in _COMMUTATIVE and len(args) == 2 and not isinstance(args[0], Placeholder):
        args = args[::-1]
    if function not in HANDLERS or not args or not isinstance(first := args[0], Placeholder):
        return None
    rest = [x.recipe if isinstance(x, Placeholder) else x for x in args[1:]]
    named = {k: x.recipe if isinstance(x, Placeholder) else x for k, x in kwargs.items()}
    result = HANDLERS[function](first.recipe, Call(function, rest, named))
    if result is first.recipe:
        return first
    if isinstance(result, tuple):
        return tuple(map(place, result))
    return place(result) if isinstance(result, Recipe) else result


def _can_defer(tensor: "Placeholder") -> bool:
    recipe = tensor.recipe
    if tensor.awaits_node and not tensor.passed_ddp and torch_private.is_ddp_sink(tensor.grad_fn):
        tensor.passed_ddp = True
        with torch.enable_grad():
            recipe.anchors += (graph.Tied.apply(blank(recipe), tensor),)
    return not recipe.family.built and _own_node(tensor) and not _in_checkpoint(tensor)


class Placeholder(DeferredLogits):
    recipe: Recipe
    awaits_node = False  # it was made in a Function's forward
    passed_ddp = False

    @classmethod
    @torch_private.graph_break
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_private.subclasses_off():
            if function in _METADATA:
                return function(*args, **kwargs)
            if function in _FACTORIES and isinstance(args[0], Placeholder):
                return function(blank(args[0].recipe), *args[1:], **kwargs)
            if function in _CASTS and len(args) > 1 and isinstance(args[1], Placeholder):
                args = args[0], blank(args[1].recipe), *args[2:]  # only its type is read
            found = [x for x in torch_private.leaves((args, kwargs)) if isinstance(x, Placeholder)]
            in_function = torch_private.in_function_forward()
            if all(map(_can_defer, found)):
                if function is Tensor.register_hook and fsdp.is_hook(args[1]):
                    return args[0].recipe.family.hooks.append(args[1])
                if not in_function:
                    result = _deferred(function, args, kwargs)
                    result = _peek(function, args, kwargs, found) if result is None else result
                else:
                    result = _copy(args[0]) if function in _CLONE and not kwargs else None
                if result is not None:
                    return result
            return _with_real(function, args, kwargs, found)

    @classmethod
    @torch_private.graph_break
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from C++, below autograd, which sends any gradient to the placeholder's node."""
        schema = torch_private.schema(operation)
        written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        if written and isinstance((kwargs or {}).get(written[0], args[0]), Placeholder):
            raise RuntimeError(
                f"{operation} writes to deferred logits from C++. Pass it logits.clone().data, or "
                "unfuse() the model."
            )

        def values(tensor: Placeholder) -> Tensor:
            _report(tensor.recipe, str(operation))
            tensor.recipe.family.bypassed = True
            return tensor.recipe.peek()

        args, kwargs = torch_private.mapped(Placeholder, values, (args, kwargs or {}))
        return operation(*args, **kwargs)

    @torch_private.graph_break
    def score(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        with torch_private.subclasses_off():
            deferrable = _can_defer(self) and not torch_private.in_function_forward()
            loss = reductions.cross_entropy(self.recipe, target, options) if deferrable else None
            if loss is None:
                return _with_real(cross_entropy, (self, target), options, [self])  # type: ignore[no-any-return]
        return loss


def _opaque_property(name: str) -> property:
    """The compiler would evaluate torch's own, with `__torch_function__` turned off."""
    inherited = getattr(Tensor, name)

    def get(tensor: Tensor) -> Any:
        return inherited.__get__(tensor)

    return property(torch_private.graph_break(get), inherited.__set__)


for _name in ("T", "mT", "H", "mH", "data", "real"):
    setattr(Placeholder, _name, _opaque_property(_name))


def place(recipe: Recipe) -> Placeholder:
    operands = recipe.operands if recipe.differentiable else []
    tensor: Placeholder = graph.Placed.apply(Placeholder, recipe, *operands)
    tensor.recipe, recipe.placeholder = recipe, weakref.ref(tensor)
    return tensor


def _copy(tensor: Placeholder) -> Placeholder:
    """DDP clones a model's outputs in a Function, and they should stay deferred."""
    recipe = tensor.recipe
    copy = place(recipe.child(Tensor.clone, twin=recipe.twin.clone(), mode=recipe.mode))
    copy.awaits_node = True
    return copy
