"""Opens a device by its name, with the package that it needs, and finds the dtypes that it has."""

import importlib
import sys

import torch

from suregrad._core import torch_private
from suregrad._core.text import first_line

_DIRECTML = "torch_directml"
# By device type. "privateuseone" is the type of any plug-in that, like DirectML, gives itself none.
_PACKAGES = {
    **dict.fromkeys(("dml", "directml", "privateuseone"), _DIRECTML),
    **{name: f"torch_{name}" for name in ("xla", "npu", "mlu", "musa", "gcu", "sdaa")},
    "hpu": "habana_frameworks.torch.core",
    "ocl": "pytorch_ocl",
    "xpu": "intel_extension_for_pytorch",  # only an older torch needs it
}


def _tried(device: str | torch.device) -> torch.device:
    """Transfers are all that it tries, since any kernel may be missing or wrong."""
    probe = torch.ones(1, dtype=torch.float32, device="cpu").to(device)
    probe.cpu()
    return probe.device


def _through_package(package: str, name: str) -> torch.device:
    kind, _, index = name.partition(":")
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        if error.name != package.partition(".")[0]:
            raise ImportError(f"importing {package} failed: {first_line(error)}") from error
        raise ImportError(f"it needs the package {package}. Install that.") from error
    if package != _DIRECTML:
        return _tried(name)
    if hasattr(module, "device"):
        return _tried(module.device(int(index)) if index else module.device())
    return _tried(name.replace(kind, torch_private.plug_in_device(), 1))


def open_device(device: str | torch.device, argument: str = "device") -> torch.device:
    """Raises ValueError, which names the `argument`, if the device cannot be used."""
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"{argument} is {device!r}, but must be a name or a torch.device.")
    name = str(device)
    package = _PACKAGES.get(name.partition(":")[0])
    try:
        try:
            return _tried(device)
        except Exception:
            if package is None:
                raise
        return _through_package(package, name)
    except Exception as error:  # each backend raises a kind of its own
        raise ValueError(f"{argument} {name} cannot be used: {first_line(error)}") from error


def why_lacking(device: torch.device, dtype: torch.dtype) -> str | None:
    """None if the device has the dtype."""
    is_directml = _DIRECTML in sys.modules and device.type == torch_private.plug_in_device()
    if is_directml and dtype in (torch.bfloat16, torch.float64):
        return "DirectML has no such dtype"  # and may end the process if it is asked for one
    try:
        probe = torch.ones(2, dtype=dtype, device="cpu").to(device)
        probe.cpu()
    except Exception as error:
        return first_line(error)
    if probe.dtype != dtype:
        return f"it turns such tensors into {probe.dtype}"
    # Some devices can store a dtype, but compute nothing in it.
    errors = []
    for operation in (torch.add, torch.mul, torch.sub):
        try:
            operation(probe, probe)
        except Exception as error:
            errors.append(first_line(error))
        else:
            return None
    return errors[0]
