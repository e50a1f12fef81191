"""Every use of PyTorch's private interfaces, so that an upgrade touches one place."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from suregrad.patching import patched

# ---- Tensors -------------------------------------------------------------------------------------


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode differentiation is following this tensor."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is neither a subclass, nor batched by vmap, nor being traced."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor:
        return False
    if torch._C._get_tracing_state() is not None:
        return False
    functorch = torch._C._functorch
    if functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the compiler's stand-in, with a shape but no data."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written in place, as far as autograd knows."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass, with the shape, strides and dtype of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def become(placeholder: torch.Tensor, real: torch.Tensor) -> None:
    """The object `placeholder` turns into the tensor `real`, and the other way round."""
    placeholder.__class__, real.__class__ = real.__class__, placeholder.__class__
    torch._C._swap_tensor_impl(placeholder, real)


def subclasses_off() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return guard


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested containers, with `function` applied to each instance of `kind`."""
    return _pytree.tree_map_only(kind, function, tree)


def tensor_hooks(tensor: torch.Tensor) -> list[Any]:
    """The dicts that hold a tensor's hooks, where it has any."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The largest magnitude of each tensor, in few launches. It is NaN if any element is."""
    return list(torch._foreach_norm(tensors, float("inf")))


# ---- The dispatcher ------------------------------------------------------------------------------


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def schema(operation: Any) -> Any:
    """None for a higher-order operator."""
    return operation._schema if isinstance(operation, torch._ops.OpOverload) else None


def decomposition(operation: Any) -> Callable[..., Any] | None:
    """A function that computes the operation from others."""
    if operation.namespace == "prims":
        return getattr(operation, "impl_aten", None)
    found: Callable[..., Any] | None = torch._decomp.decomposition_table.get(operation)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if found is None and operation.has_kernel_for_dispatch_key(composite):
        return operation.decompose  # type: ignore[no-any-return]
    return found


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs from autograd, autocast and every mode."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad(), autocast_off():
        yield


def has_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def plug_in_device() -> str:
    return torch._C._get_privateuse1_backend_name()


def modes_off() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = _disable_current_modes()
    return guard


def product_roundoff(device_type: str, kind: str) -> float:
    """How coarsely the user lets float32 operands of "matmul", "conv" or "rnn" be rounded."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        library = backends.mkldnn
        if device_type == "cuda":
            library = backends.cuda if kind == "matmul" else backends.cudnn
        setting = getattr(library, kind).fp32_precision
    elif device_type == "cuda" and kind != "matmul":
        setting = "tf32" if backends.cudnn.allow_tf32 else "ieee"
    else:
        setting = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": 2.0**-10, "bf16": 2.0**-8}.get(setting, 0.0)


def autocast_off() -> AbstractContextManager[Any]:
    """Turns autocast off on every device, even one that `torch.autocast` does not know."""
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


# ---- Autograd and modules ------------------------------------------------------------------------

MODULE_CALL: CodeType = nn.Module._call_impl.__code__
# The wrapper around an optimizer's step, which calls its hooks.
HOOKED_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def copyable_state(module: nn.Module) -> dict[str, Any]:
    """Its attributes, less what `compile()` left there."""
    return {name: x for name, x in vars(module).items() if name != "_compiled_call_impl"}


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Unlike `getattr`, it does not look into a module that this one wraps."""
    return module._modules.get(name)


def forward_hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {name: vars(module)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}


def output_hooks(module: nn.Module) -> list[Any]:
    """Those that see a module's output or its gradient."""
    tables = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_unhooked(module: nn.Module) -> bool:
    return not (module._forward_pre_hooks or module._forward_hooks or has_backward_hooks(module))


def run_pre_hooks(module: nn.Module, input: Any, wanted: Callable[[Any], bool]) -> Any:
    """What a module's forward would get for one input."""
    args: Any = (input,)
    for key, hook in list(module._forward_pre_hooks.items()):
        if wanted(hook) and key in module._forward_pre_hooks_with_kwargs:
            args = (hook(module, args, {}) or (args,))[0]
        elif wanted(hook) and (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args[0]


def without_mode_key(argument: Any) -> Any:
    """torch.library gives its Functions the dispatch keys of the call, a mode's among them."""
    if not isinstance(getattr(argument, "keyset", None), torch._C.DispatchKeySet):
        return argument
    return dataclasses.replace(argument, keyset=argument.keyset.remove(torch._C.DispatchKey.Python))


def in_function_forward() -> bool:
    """Whether the forward of a custom Function is running, which turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _saving_hooks() -> Any:
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top and top(False)


def running_checkpoint() -> Any:
    """Stands for the innermost non-reentrant checkpoint. None outside one, or on an old torch."""
    hooks = _saving_hooks()
    ours = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if ours else None


@contextlib.contextmanager
def leaving_checkpoints(until: Any) -> Iterator[None]:
    """What autograd saves is hidden from the running checkpoints that lie within `until`."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while running_checkpoint() not in (None, until):
            stack.callback(autograd._push_saved_tensors_default_hooks, *_saving_hooks())
            autograd._pop_saved_tensors_default_hooks()
        yield


def is_ddp_sink(node: Any) -> bool:
    """DDP passes a model's outputs through this node, which leaves their gradients as they are."""
    return function_of(node) is nn.parallel.distributed._DDPSink


def backward_task() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def running_node() -> Any:
    return torch._C._current_autograd_node()


def latest_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made the node, if any did."""
    return getattr(node, "_forward_cls", None)


# ---- GPUs ----------------------------------------------------------------------------------------


def gpu_compiler() -> Any:
    """NVRTC or hipRTC."""
    return torch.cuda._utils._get_gpu_rtc_library()


@functools.cache
def gpu_driver() -> Any:
    """CUDA's driver, or HIP's runtime under the same names."""
    return torch.cuda._utils._get_gpu_runtime_library()


# ---- The compiler --------------------------------------------------------------------------------


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the wrapper that torch.compile puts around a function."""
    if not code.co_filename.endswith("eval_frame.py"):
        return False
    return code.co_name == "compile_wrapper" or (
        code.co_name == "_fn" and "cleanups" in code.co_varnames
    )


def without_compiler() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly, and what was compiled for them is kept."""
    import torch._dynamo.eval_frame as frames

    if hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    set_callback = frames.set_eval_frame  # type: ignore[attr-defined]
    return patched(frames, "set_eval_frame", lambda callback: set_callback(None))


def graph_break(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable` for what traced code calls. It imports the compiler when called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


def opaque_to_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments)

    return call
