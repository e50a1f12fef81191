"""Every use of FSDP2's private state. It fails loudly where that is not as expected."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad._core.version import require_recent_torch
from suregrad._core.weak import SharedWeakSet
from suregrad.distributed import world

_STATE = "_modules _modules_to_run_forward _pre_backward _is_root _mp_policy"
_GROUP = (
    "fsdp_params is_unsharded reshard reduce_grads all_reduce_grads _reshard_after_forward "
    "_training_state mesh_info"
)


def _expect(owner: Any, names: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            raise RuntimeError(
                f"suregrad does not know the FSDP of torch {torch.__version__}: its "
                f"{type(owner).__name__} has no {name}. Upgrade suregrad, or use torch 2.16."
            )


def _groups_of(state: Any) -> list[Any]:
    """A unit has a list of groups of parameters, or in an older torch at most one."""
    if "_fsdp_param_groups" not in vars(state) and hasattr(state, "_fsdp_param_group"):
        return [] if state._fsdp_param_group is None else [state._fsdp_param_group]
    _expect(state, "_fsdp_param_groups")
    return list(state._fsdp_param_groups)


def _reshard_unless_training(reference: "weakref.ref[Any]") -> None:
    group: Any = reference()
    if not (group._training_state.name == "FORWARD" and torch.is_grad_enabled()):
        type(group).reshard(group)


_kept: SharedWeakSet[Any] = SharedWeakSet()  # the groups that stay gathered after forward
_optimizer_hooks: list[RemovableHandle] = []  # it holds one while any group is kept
_hook_lock = threading.Lock()


def _is_left_gathered(group: Any) -> bool:
    return bool(group.is_unsharded and group._training_state.name == "IDLE")


def _drop_stale_copies(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A forward that had no backward leaves the head gathered, and FSDP would use that again."""
    if left := list(filter(_is_left_gathered, _kept)):
        stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
        for group in left:
            if any(id(each.sharded_param) in stepped for each in group.fsdp_params):
                type(group).reshard(group)


def _watch_optimizers_while_kept() -> None:
    with _hook_lock:
        needed = any(True for _ in _kept)
        if needed and not _optimizer_hooks:
            hook = torch_private.opaque_to_compiler(_drop_stale_copies)
            _optimizer_hooks.append(register_optimizer_step_post_hook(hook))
        elif _optimizer_hooks and not needed:
            _optimizer_hooks.pop().remove()


class Unit:
    """What one call of `fully_shard` made."""

    def __init__(self, state: Any) -> None:
        require_recent_torch("A model that FSDP has sharded")
        _expect(state, _STATE)
        self._groups = _groups_of(state)
        for group in self._groups:
            _expect(group, _GROUP)
        self._state = state
        self.modules: tuple[nn.Module, ...] = state._modules

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unit) and other._state is self._state

    def __hash__(self) -> int:
        return id(self._state)

    def _parameters(self) -> list[Any]:
        return [each for group in self._groups for each in group.fsdp_params]

    def attributes(self) -> Iterator[tuple[nn.Module, str, Any]]:
        """(module, name, origin) for each parameter. Those that were tied share an origin."""
        for each in self._parameters():
            info, origin = each._module_info, getattr(each, "_orig_param_uid", id(each))
            yield info.module, info.param_name, origin
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, origin

    def gathered_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each gathered parameter that exists so far, with its sharded one."""
        for each in self._parameters():
            if (whole := getattr(each, "_unsharded_param", None)) is not None:
                yield whole, each.sharded_param

    @property
    def records_ties(self) -> bool:
        """An older FSDP forgets which of its parameters were one tensor with another unit's."""
        return all(hasattr(each, "_orig_param_uid") for each in self._parameters())

    @property
    def meshes(self) -> list[Any]:
        """Those over which the unit's parameters are sharded and replicated."""
        return [group.mesh_info.mesh for group in self._groups]

    @property
    def is_gathered(self) -> bool:
        return all(group.is_unsharded for group in self._groups)

    @property
    def frees_after_forward(self) -> bool:
        return any(group._reshard_after_forward for group in self._groups)

    @property
    def has_run(self) -> bool:
        return self._state._is_root is not None

    @property
    def compute_dtype(self) -> torch.dtype | None:
        policy = self._state._mp_policy
        return policy.param_dtype if policy.cast_forward_inputs else None

    def expects(self, module: nn.Module) -> bool:
        """Whether the module's own hooks should enter the unit now.

        A group whose forward has ended must not be entered again: it would be reduced twice.
        """
        return self.modules == (module,) or module in self._state._modules_to_run_forward

    def keep_gathered(self, keep: bool = True) -> None:
        """Keeps the weights gathered after forward, because a head's backward follows at once.

        With gradients off they are still freed.
        """
        for group in self._groups:
            if keep and "reshard" not in vars(group):
                group.reshard = functools.partial(_reshard_unless_training, weakref.ref(group))
                _kept.add(group)
                _watch_optimizers_while_kept()
            elif not keep and vars(group).pop("reshard", None):
                _kept.discard(group)
                _watch_optimizers_while_kept()
                if _is_left_gathered(group):
                    group.reshard()

    @contextlib.contextmanager
    def gathered(self, until_backward: bool = True) -> Iterator[None]:
        """A collective call, if the unit is sharded. With gradients off it is freed at once."""
        module: Any = self.modules[0]
        gathers = not self.is_gathered
        if gathers:
            module.unshard()
        try:
            yield
        finally:
            if gathers and not (until_backward and torch.is_grad_enabled()):
                self.reshard()

    def reshard(self) -> None:
        for group in self._groups:
            type(group).reshard(group)

    def reshard_if_idle(self) -> None:
        """Leaves alone the weights of a forward or a backward that is still running."""
        for group in filter(_is_left_gathered, self._groups):
            type(group).reshard(group)

    def syncing(self) -> contextlib.ExitStack:
        """Within this context backward reduces the gradients, even during an accumulation."""
        with contextlib.ExitStack() as stack:
            for group in self._groups:
                stack.enter_context(patched(group, "reduce_grads", True))
                stack.enter_context(patched(group, "all_reduce_grads", True))
            return stack.pop_all()

    @property
    def before_backward(self) -> Callable[[Tensor], Tensor]:
        """The hook that gathers the unit for backward, and has its gradients reduced."""
        return self._state._pre_backward  # type: ignore[no-any-return]


def _states() -> dict[nn.Module, Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    entries = list(registry._module_state_mapping.items()) if registry else []
    states = {module: x() if isinstance(x, weakref.ref) else x for module, x in entries}
    return {module: x for module, x in states.items() if hasattr(x, "_pre_backward")}


def _units(states: Iterable[Any]) -> list[Unit]:
    return [Unit(state) for state in dict.fromkeys(states)]


def unit_at(module: Any) -> list[Unit]:
    """The unit that this very module heads, if any."""
    found = isinstance(module, nn.Module) and hasattr(module, "_get_fsdp_state")
    return [Unit(module._get_fsdp_state())] if found else []


def units_in(model: nn.Module) -> list[Unit]:
    states = _states()
    return _units(states[module] for module in model.modules() if module in states)


def _notice(thread: int, callback: Callable[[], None], module: nn.Module, args: Any) -> None:
    if threading.get_ident() == thread:
        callback()


@contextlib.contextmanager
def noticing_units(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back whenever this thread is about to enter a unit through FSDP's hooks."""
    hook = functools.partial(
        torch_private.opaque_to_compiler(_notice), threading.get_ident(), callback
    )
    with contextlib.ExitStack() as stack:
        for module in _states():
            stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
        yield


_owners: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def owners_of(modules: Iterable[nn.Module]) -> list[Unit]:
    """The units that hold these modules' own parameters, in the modules' order."""
    if not world.is_distributed():
        return []
    holders = [x for x in modules if next(x.parameters(recurse=False), None) is not None]
    if unknown := {x for x in holders if x not in _owners}:
        for root, state in _states().items():
            if unknown.intersection(root.modules()):
                held = unknown.intersection(module for module, _, _ in Unit(state).attributes())
                _owners.update(dict.fromkeys(held, weakref.ref(state)))
    return _units(state for x in holders if x in _owners and (state := _owners[x]()))


_sharded: Any = WeakIdKeyDictionary()


def sharded_parameter(tensor: Tensor) -> Tensor:
    """The parameter that the optimizer holds, for the gathered one that forward uses."""
    if not isinstance(tensor, nn.Parameter) or not world.is_distributed():
        return tensor
    if tensor not in _sharded:
        for unit in _units(_states().values()):
            _sharded.update({whole: weakref.ref(part) for whole, part in unit.gathered_pairs()})
    sharded = _sharded.setdefault(tensor, lambda: None)()
    return tensor if sharded is None else sharded


def is_hook(hook: Any) -> bool:
    """Whether FSDP2 or FSDP1 has registered this hook, on a module or on a tensor.

    That of `noticing_units` counts too, since it belongs wherever FSDP's own hooks run.
    """
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(
        ("torch.distributed.fsdp", "torch.distributed._composable.fsdp", __name__)
    )
