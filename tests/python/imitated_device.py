"""An imitation of a faulty accelerator, as a PrivateUse1 device over CPU memory.

It has no float64, and the backward of nll_loss returns zeros for reduction="none". Importing this
module registers it for good, so only a process of its own does.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("imitation")
DEVICE = torch.device("imitation", 0)
aten = torch.ops.aten

operations = []  # every operation that ran, by name
transfers = []  # those that brought values to the host

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_never_freed = []


def _alias(tensor, blank, device):
    """`blank` becomes a view, on `device`, of the memory of `tensor`."""
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, blank, shared, *layout)
    return blank


def _on_device(tensor, blank=None):
    if tensor.dtype == torch.float64:
        raise RuntimeError("this device has no float64")
    _never_freed.append(tensor)
    if blank is None:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _alias(tensor, blank, DEVICE)


def _on_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == DEVICE.type:
        blank = torch.empty(value.shape if value.numel() == 0 else 0, dtype=value.dtype)
        return _alias(value, blank, torch.device("cpu")) if value.numel() else blank
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(operation, *arguments, **keywords):
    operations.append(operation.__name__)
    host_arguments, host_keywords = pytree.tree_map(_on_host, (arguments, keywords))
    if operation is aten._copy_from.default:
        if arguments[1].is_cpu:
            transfers.append(operation.__name__)
        host_arguments[1].copy_(host_arguments[0])
        return arguments[1]
    if operation in (aten._local_scalar_dense.default, aten.nonzero.default):
        transfers.append(operation.__name__)
    # Scalars that torch had wrapped as tensors arrive as numbers, so the overload is chosen again.
    result = operation.overloadpacket(*host_arguments, **host_keywords)
    if operation.overloadpacket is aten.nll_loss_backward and arguments[4] == 0:
        result.zero_()

    # An operation that writes to an argument returns that argument, which it may have resized.
    given = zip(
        pytree.tree_leaves((host_arguments, host_keywords)),
        pytree.tree_leaves((arguments, keywords)),
        strict=True,
    )
    originals = {id(host): original for host, original in given}

    def back(tensor):
        original = originals.get(id(tensor))
        unchanged = original is not None and original.shape == tensor.shape
        return original if unchanged else _on_device(tensor, original)

    return pytree.tree_map_only(torch.Tensor, back, result)


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_views = torch.library.Library("aten", "IMPL")
for _view in (aten.view.default, aten.as_strided.default, aten._reshape_alias.default):
    _views.impl(
        _view, lambda *given, view=_view: view.redispatch(_CPU_KERNEL, *given), "PrivateUse1"
    )
