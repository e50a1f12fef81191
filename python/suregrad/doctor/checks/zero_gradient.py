"""A trainable parameter's gradient is exactly zero.

Observes:  each gradient, and the call where its zeros began (see trace/provenance.py).
Concludes: `zero_gradient`, for parameters whose gradient was all zeros in every step.
Excuses:   experts that got no token; one rank's shard of a gradient; a gradient that is zero only
           until another parameter leaves zero, as LoRA's A waits for B.
"""

from torch import Tensor

from suregrad.distributed import world
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.review import FREEZE, grouped
from suregrad.doctor.report import OPTIMIZER

_FIX = (
    "Check what zeroes it there: a factor or a mask of zeros, units that are all dead, "
    f"weights that all start at zero, rounding, or underflow in float16. {FREEZE}"
)


def _got_no_token(review: Review, parameter: Tensor) -> bool:
    branch, zeros = review.idle.get(parameter), review.gradients[parameter].zeros
    from_empty_input = branch is not None and zeros is not None and zeros.empty
    return from_empty_input or healthy.is_routed(branch, review.trace)


def _waiting(review: Review, parameters: list[Tensor], moving: set[Tensor]) -> set[Tensor]:
    """Those whose gradient is zero only because of an all-zero parameter that will move."""
    # The origin of zeros is lost when ranks communicate, so any such parameter must do.
    communicates = review.trace.operations.collectives
    if communicates and any(scan.scan(host.local(x)).all_zero for x in moving):
        return set(parameters)
    causes = {x: zeros.waits_for for x in parameters if (zeros := review.gradients[x].zeros)}
    waiting: set[Tensor] = set()
    while found := {x for x in causes if causes[x] & (moving | waiting)} - waiting:
        waiting |= found
    return waiting


class ZeroGradient(Check):
    order = 60

    def conclude(self, review: Review) -> None:
        gradients, root = review.gradients, review.root
        if review.trace.provenance.arrival is not None:
            return  # a NaN or Inf makes every gradient meaningless
        zero = [x for x in review.parameters if gradients[x].present and not gradients[x].nonzero]
        no_token = grouped(zero, lambda x: _got_no_token(review, x))
        review.leave_unchecked(no_token[True], healthy.NOT_ROUTED)
        zero, moving = no_token[False], set(filter(review.has_gradient, review.inventory.trainable))
        if moving and not review.trace.backward.covers_all_shards:
            sharded = grouped(zero, world.is_dtensor)
            review.leave_unchecked(sharded[True], "this rank's shard of their gradient is zero")
            zero = sharded[False]
        waiting = _waiting(review, zero, moving) - set(root.parameters if root else ())
        why = "their gradient is zero until a parameter that starts at zero has moved"
        review.leave_unchecked(list(waiting), why)
        zero = [x for x in zero if x not in waiting]
        if root is not None and root.place.phase != OPTIMIZER:
            review.blame_root(zero, "a gradient of zeros")
            return
        sites = {x: zeros.site for x in zero if (zeros := gradients[x].zeros)}
        lines = {x: (site.op, site.place.lines) for x, site in sites.items()}
        for group in grouped(zero, lines.get).values():
            what, where = "the gradient is exactly zero.", {}
            if site := sites.get(group[0]):
                what += f" The zeros come from {site.described.rstrip(',')}."
                where = review.located(site)
            review.add("zero_gradient", group, what, _FIX, **where)
