"""The older form of fused dropout, which CUDA and XPU keep. Its mask is of bytes."""

from typing import Any

from suregrad.doctor.reference.formulas.elementwise import pointwise
from suregrad.doctor.reference.rules import RULES, elementwise, rule
from suregrad.doctor.reference.values import Value


@rule("_fused_dropout", elementwise, sees_results=True)
def _dropout(x: Value, kept: float, generator: Any = None, *, results: list[Value]) -> Any:
    output, mask = RULES["native_dropout"].formula(x, 1 - kept, True, results=results)
    # A mask of zeros and ones is judged through the output. As a result of its own it would also be
    # held to the meta kernel, which in torch 2.4 wrongly gives it the input's dtype.
    return [output, mask if results[1].value.max(initial=0) > 1 else None]


pointwise("_masked_scale")(lambda x, mask, scale: x * mask * scale)
