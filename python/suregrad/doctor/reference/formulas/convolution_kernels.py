"""The convolutions of cuDNN, MIOpen, MPS and out-of-tree backends, as cases of `convolution`.

torch mostly calls these from inside `convolution`, where the doctor checks them as a part of it.
They show by their own names when a backend, a compiled graph or a fused module calls them.
"""

import dataclasses
from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas import convolution  # noqa: F401 (fills RULES)
from suregrad.doctor.reference.formulas.elementwise import compare
from suregrad.doctor.reference.formulas.signatures import Signature, signatures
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
_TF32 = 8 * 2.0**-10  # its rounding, with the margin that every product gets


def _completed(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """With the arguments of `convolution` or its backward that the operator leaves out."""
    implied = {"bias": None, "bias_sizes": None, "output_padding": [0]}
    # Only the depthwise operators have no `groups`.
    more = {"transposed": "transpose" in name, "groups": given["input"].shape[1]}
    return {**implied, **more, **given, "output_mask": [*given.get("output_mask", ()), False]}


def _register(own: Signature) -> None:
    [general] = signatures("convolution_backward" if "backward" in own.name else "convolution")
    known = RULES[general.name]

    def in_general_order(given: dict[str, Any]) -> list[Any]:
        return [_completed(own.name, given)[name] for name in general.names]

    def splits(arguments: Arguments) -> list[Split]:
        assert known.splits is not None
        found = []
        for split in known.splits(Arguments(in_general_order(own.bind(*arguments)), {})):
            axes = {general.names[place]: dims for place, dims in split.arguments.items()}
            axes["z"] = split.results.get(0, ())
            found.append(dataclasses.replace(split, arguments=own.keyed(axes)))
        return found

    def formula(*args: Any, **kwargs: Any) -> Any:
        given, now = own.bind(args, kwargs), precision()
        if given.get("allow_tf32") and now.digits == 24:
            now = now._replace(product=max(now.product, _TF32))
        with working_in(now):
            extras = {name: kwargs[name] for name in ("results", "wanted") if name in kwargs}
            result = known.formula(*in_general_order(given), **extras)
        if "z" in given:
            result = result + given["z"] * (1 if given["alpha"] is None else given["alpha"])
        return compare(np.maximum, result, 0) if "relu" in own.name else result

    RULES[own.name] = dataclasses.replace(known, formula=formula, splits=splits)


for _signature in signatures(_OPERATORS, self="input"):
    _register(_signature)
