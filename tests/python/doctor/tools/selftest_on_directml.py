"""Prints the reports that test_selftest.py judges. `torch_directml` is that test's stand-in."""

import contextlib
import io
import json
import sys

import torch

import suregrad
from spoiling import Spoiling
from suregrad._core import torch_private
from suregrad.cli import main
from suregrad.doctor.tools import selftest
from suregrad.doctor.tools.selftest_cases import CASES

aten = torch.ops.aten


class ReportedFaults(torch_private.DispatchMode):
    """The imitated device adds a fourth: zeros from the backward of a per-token nll_loss."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is aten.addcdiv_.default and not args[0].is_contiguous():
            return args[0]
        result = operation(*args, **(kwargs or {}))
        if operation is aten.mul.Tensor and getattr(args[1], "dtype", None) == torch.bool:
            return result.bool()
        if operation is aten._softmax.default and 257 <= args[0].shape[-1] <= 384:
            return result.roll(1, -1)
        return result


class WithoutGelu(torch_private.DispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is aten.gelu.default:
            raise NotImplementedError("this device has no gelu")
        return operation(*args, **(kwargs or {}))


def report_of(*cases, device="dml", dtype=None):
    selftest.CASES = {name: CASES[name] for name in cases}
    return json.loads(suregrad.selftest(device, dtype).to_json())


assert "torch_directml" not in sys.modules
reports = {"bfloat16": report_of("clamp", dtype=torch.bfloat16)}
reports["float64"] = report_of("clamp", device="directml", dtype="float64")
with contextlib.redirect_stdout(io.StringIO()):
    reports["status"] = main(["selftest", "--device", "dml", "--dtype", "bfloat16"])
with ReportedFaults():
    cases = "cross_entropy with reduction=none", "mixed dtypes", "plain AdamW", "softmax"
    reports["faulty"] = report_of(*cases, dtype=torch.float32)
with WithoutGelu():
    reports["with gaps"] = report_of("gelu with tanh")
    with Spoiling("aten.gelu_backward.default"):
        reports["behind a gap"] = report_of("gelu with tanh", dtype=torch.float32)
del sys.modules["torch_directml"]
reports["float64, by trying"] = report_of("clamp", device="imitation", dtype=torch.float64)
print(json.dumps(reports))
