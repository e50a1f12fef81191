"""Values enter the model in a form that is almost surely not meant.

Observes:  ranges that are made in 16 bits or converted to them, and what the first layers read.
Concludes: `suspect_setup`, if consecutive positions are rounded to the same number; or if a
           convolution or linear layer reads pixels of 0 to 255.
Excuses:   ranges that 16 bits hold exactly; pixels that the model scales or normalises itself.
"""

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings
from suregrad.doctor.report import FORWARD, WARNING, Finding
from suregrad.doctor.trace.events import OperationCall

_EXACT_UP_TO = {torch.bfloat16: 256, torch.float16: 2048}
_DATA_ARGUMENT = {"convolution": 0, "addmm": 1, "mm": 0, "linear": 0}
_SAMPLE = 4096


def _line_of(tensor: Tensor) -> host.Array:
    """The values along its longest dimension, at the end of the others."""
    longest = int(np.argmax(tensor.shape))
    index = tuple(slice(None) if dim == longest else -1 for dim in range(tensor.ndim))
    return host.values(tensor[index])


def _merged_positions(call: OperationCall) -> str | None:
    result = call.result
    limit = _EXACT_UP_TO.get(result.dtype) if isinstance(result, Tensor) else None
    if limit is None or not result.ndim or not result.numel() or not host.is_readable(result):
        return None
    if call.about.name == "_to_copy":
        (source,) = call.inputs
        if source.requires_grad or not host.is_readable(source) or max(source.shape) < 8:
            return None
        exact = _line_of(source)
        if not (np.diff(exact) == 1).mean() > 0.9:
            return None
    rounded = _line_of(result)
    if (
        rounded.max() < limit
        or len(np.unique(rounded[rounded >= limit])) == (rounded >= limit).sum()
    ):
        return None
    dtype = str(result.dtype).removeprefix("torch.")
    return (
        f"Positions up to {rounded.max():,.0f} are held in {dtype}, which counts exactly only to "
        f"{limit:,}. Beyond that, neighbouring positions become the same."
    )


def _raw_pixels(call: OperationCall) -> str | None:
    x = call.given.args[_DATA_ARGUMENT[call.about.name]]
    if x.requires_grad or x.numel() < 64 or not (host.is_readable(x) and x.is_floating_point()):
        return None
    if not any(each.requires_grad for each in call.inputs) and x.ndim < 4:
        return None
    values = host.take(x, host.spread(x.numel(), _SAMPLE))
    are_bytes = values.min() >= 0 and values.max() <= 255 and values.mean() > 8
    if x.ndim >= 4:  # a mean and deviation meant for values up to 1 may have been applied too
        are_pixels = are_bytes or values.mean() > 30
    else:
        are_pixels = are_bytes and x.shape[-1] >= 48 and not (values % 1).any()
    if not (are_pixels and values.max() > 128):
        return None
    return (
        f"This layer reads values from {values.min():g} to {values.max():g}, as of images that "
        "were never scaled. Initial and pretrained weights expect values of about 1."
    )


class SuspectInputs(Check):
    order = 121
    subject = "the range of the inputs"

    def __init__(self) -> None:
        self._findings: dict[str, Finding] = {}

    def after_kernel(self, call: OperationCall) -> None:
        name = call.about.name
        if call.place.phase != FORWARD:
            return
        if name in ("arange", "_to_copy") and (message := _merged_positions(call)):
            fix = "Compute positions and angles in float32 with autocast off, then cast the result."
        elif name in _DATA_ARGUMENT and (message := _raw_pixels(call)):
            fix = "Divide the images by 255, and normalise them as the model expects."
        else:
            return
        finding = findings.at(call.trace, call.place, "suspect_setup", WARNING, message, fix)
        self._findings.setdefault(fix, finding)

    def conclude(self, review: Review) -> None:
        review.report.findings += self._findings.values()
