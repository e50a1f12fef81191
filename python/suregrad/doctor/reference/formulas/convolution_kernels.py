"""The convolutions of cuDNN, MIOpen, MPS and out-of-tree backends, and cuDNN's grid sampling.

torch mostly calls the convolutions from inside `convolution`, where the doctor checks them as a
part of it. They show by their own names when a backend or a fused module calls them.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas import convolution, grid_sampling  # noqa: F401 (fills RULES)
from suregrad.doctor.reference.formulas.elementwise import compare
from suregrad.doctor.reference.formulas.signatures import Signature, signatures, special_case
from suregrad.doctor.reference.rules import RULES, Arguments
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import precision, working_in

_OPERATORS = """
    cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
    miopen_convolution miopen_convolution_transpose miopen_depthwise_convolution
    miopen_convolution_relu miopen_convolution_add_relu
    _mps_convolution mps_convolution_backward
    _mps_convolution_transpose mps_convolution_transpose_backward
    convolution_overrideable convolution_backward_overrideable
    _conv_depthwise2d conv_depthwise3d
"""
# What `grid_sample` hands to cuDNN: bilinear, padded with zeros, and with the corners aligned.
_CUDNN_SAMPLING = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": True}
_TF32 = 8 * 2.0**-10  # its rounding, with the margin that every product gets


def _completed(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """With the arguments of `convolution` or its backward that the operator leaves out."""
    implied = {"bias": None, "bias_sizes": None, "output_padding": [0]}
    # Only the depthwise operators have no `groups`.
    more = {"transposed": "transpose" in name, "groups": given["input"].shape[1]}
    return {**implied, **more, **given, "output_mask": [*given.get("output_mask", ()), False]}


def _register(own: Signature) -> None:
    general = "convolution_backward" if "backward" in own.name else "convolution"
    known = special_case(own, general, functools.partial(_completed, own.name))

    def splits(arguments: Arguments) -> list[Split]:
        """`z`, which is added to the result, has its axes."""
        assert known.splits is not None
        return [
            dataclasses.replace(x, arguments={**x.arguments, **own.keyed({"z": x.results[0]})})
            for x in known.splits(arguments)
        ]

    def formula(*args: Any, **kwargs: Any) -> Any:
        given, now = own.bind(args, kwargs), precision()
        if given.get("allow_tf32") and now.digits == 24:
            now = now._replace(product=max(now.product, _TF32))
        with working_in(now):
            result = known.formula(*args, **kwargs)
        if "z" in given:
            result = result + given["z"] * (1 if given["alpha"] is None else given["alpha"])
        return compare(np.maximum, result, 0) if "relu" in own.name else result

    RULES[own.name] = dataclasses.replace(
        known, formula=formula, splits=splits if "z" in own.names else known.splits
    )


for _signature in signatures(_OPERATORS, self="input"):
    _register(_signature)
for _signature in signatures("cudnn_grid_sampler cudnn_grid_sampler_backward", self="input"):
    RULES[_signature.name] = special_case(
        _signature,
        _signature.name.replace("cudnn_grid_sampler", "grid_sampler_2d"),
        lambda given: {**given, **_CUDNN_SAMPLING, "output_mask": [True, True]},
    )
