"""The insides of `nn.Module`, and its hooks."""

import dataclasses
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

MODULE_CALL: CodeType = nn.Module._call_impl.__code__
# The wrapper around an optimizer's step, which calls its hooks.
HOOKED_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def copyable_state(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without the compiled function that `Module.compile` stores."""
    return {name: x for name, x in vars(module).items() if name != "_compiled_call_impl"}


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Unlike `getattr`, it does not look into a module that this one wraps."""
    return module._modules.get(name)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, it keeps repeats, and takes a module that is not initialised yet."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def holds(module: nn.Module, weight: torch.Tensor) -> bool:
    """Whether it is the module's own parameter, or the tensor that FSDP1 has put in its place."""
    return any(each is weight for each in (*module._parameters.values(), *vars(module).values()))


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {name: vars(module)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}


def output_hooks(module: nn.Module) -> list[Any]:
    """The hooks that see a module's output or its gradient."""
    tables = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Its parameters and buffers, and the plain attributes that FSDP1 puts in their places."""
    plain = {name: x for name, x in vars(module).items() if isinstance(x, torch.Tensor)}
    return {**module._parameters, **module._buffers, **plain}


def is_observed(module: nn.Module) -> bool:
    """Whether calling it runs a hook, be that its own or one for all modules."""
    return not is_unhooked(module) or bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def is_unhooked(module: nn.Module) -> bool:
    return not (module._forward_pre_hooks or module._forward_hooks or has_backward_hooks(module))


def run_pre_hooks(module: nn.Module, input: Any, wanted: Callable[[Any], bool]) -> Any:
    """Runs the `wanted` forward pre-hooks on one input, and returns what forward would get."""
    args: Any = (input,)
    for key, hook in list(module._forward_pre_hooks.items()):
        if wanted(hook) and key in module._forward_pre_hooks_with_kwargs:
            args = (hook(module, args, {}) or (args,))[0]
        elif wanted(hook) and (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args[0]


def without_mode_key(argument: Any) -> Any:
    """An argument of a torch.library Function, fit to be passed again with no dispatch mode on.

    One of its arguments holds the call's dispatch keys, among them the key of the running mode.
    """
    if not isinstance(getattr(argument, "keyset", None), torch._C.DispatchKeySet):
        return argument
    return dataclasses.replace(argument, keyset=argument.keyset.remove(torch._C.DispatchKey.Python))
