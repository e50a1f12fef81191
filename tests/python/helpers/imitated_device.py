"""An imitation of a faulty accelerator, as a PrivateUse1 device over CPU memory.

It has no float64, and the backward of nll_loss returns zeros for reduction="none". Like CUDA, it
can capture a graph and replay it. Importing this module registers the device for good, so only a
process of its own does.
"""

import contextlib

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("imitation")
DEVICE = torch.device("imitation", 0)
aten = torch.ops.aten
torch.imitation.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]  # for checkpoint

operations = []  # every operation that ran, by name
transfers = []  # those that brought values to the host

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_never_freed = []
_graphs = []  # the one that is being captured: a list of functions that do each step again


def is_capturing(device):
    return device.type == DEVICE.type and bool(_graphs)


@contextlib.contextmanager
def capture():
    """Gives a function that runs the block's operations again, on the same memory."""
    steps = []
    _graphs.append(steps)
    try:
        yield lambda: [step() for step in steps]
    finally:
        _graphs.clear()


def record(step):
    for steps in _graphs:
        steps.append(torch.no_grad()(step))


def _note_transfer(operation):
    assert not _graphs, f"{operation} waits for the device while a graph is being captured"
    transfers.append(operation.__name__)


def _compute(operation, arguments, keywords):
    # Scalars that torch had wrapped as tensors arrive as numbers, so the overload is chosen again.
    result = operation.overloadpacket(*arguments, **keywords)
    if operation.overloadpacket is aten.nll_loss_backward and arguments[4] == 0:
        result.zero_()
    return result


def _compute_again(operation, arguments, keywords, result):
    again = _compute(operation, arguments, keywords)
    for old, new in zip(pytree.tree_leaves(result), pytree.tree_leaves(again), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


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
            _note_transfer(operation)
        assert not (_graphs and arguments[0].is_cpu and arguments[0].ndim), "a copy from the host"
        host_arguments[1].copy_(host_arguments[0])
        record(lambda: host_arguments[1].copy_(host_arguments[0]))
        return arguments[1]
    if operation in (aten._local_scalar_dense.default, aten.nonzero.default):
        _note_transfer(operation)
    result = _compute(operation, host_arguments, host_keywords)
    record(lambda: _compute_again(operation, host_arguments, host_keywords, result))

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
