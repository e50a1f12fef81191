"""A trainable parameter's gradient is exactly zero.

Observes:  each gradient, and the call where its zeros began (see trace/provenance.py).
Concludes: `zero_gradient`, for parameters whose gradient was all zeros in every step.
Excuses:   experts that got no token; one rank's shard of a gradient; a gradient that is zero only
           until another parameter leaves zero, as LoRA's A waits for B. A bias whose
           terms cancel, as the last one does in a ranking loss, is a warning.
"""

from collections import defaultdict

from torch import Tensor

from suregrad.distributed import world
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.review import FREEZE, grouped
from suregrad.doctor.report import BACKWARD, OPTIMIZER, WARNING

_FIX = (
    "Check what zeroes it there: a factor or a mask of zeros, units that are all dead, "
    f"weights that all start at zero, rounding, or underflow in float16. {FREEZE}"
)
_CANCELS = (
    "the gradient is exactly zero, because its terms cancel. A bias has no effect on a loss that "
    "compares two scores, or before a norm or a softmax."
)
# The operations in which the terms of a bias's gradient are added up.
_SUMS = (
    "sum",
    "add",
    "index_add",
    "index_put",
    "scatter_add",
    "embedding_dense_backward",
    "convolution_backward",
    "linear_backward",
    "native_layer_norm_backward",
    "native_batch_norm_backward",
    "native_group_norm_backward",
)


def _had_empty_input(review: Review, parameter: Tensor) -> bool:
    zeros = review.gradients[parameter].zeros
    return parameter in review.idle and zeros is not None and zeros.empty


def _cancelling(review: Review, zero: list[Tensor]) -> set[Tensor]:
    """The vectors whose zeros come from a sum of nonzero terms, and reach no matrix."""
    marks = {x: zeros for x in zero if (zeros := review.gradients[x].zeros)}
    of_matrices = {zeros.site for x, zeros in marks.items() if not healthy.is_vector(x)}
    found = set()
    for parameter, zeros in marks.items():
        place, name = zeros.site.place, zeros.site.op.removeprefix("aten.").partition(".")[0]
        is_sum = place.phase == BACKWARD and place.function is None and name.strip("_") in _SUMS
        if is_sum and zeros.site not in of_matrices:
            found.add(parameter)
    if review.trace.operations.collectives:  # the origin of zeros is lost when ranks communicate
        found |= healthy.lone_biases(review.inventory, zero)
    return found


def _waiting(review: Review, parameters: list[Tensor], moving: set[Tensor]) -> set[Tensor]:
    """Those whose gradient is zero only because of an all-zero parameter that will move."""
    # The origin of zeros is lost when ranks communicate, so any such parameter must do.
    communicates = review.trace.operations.collectives
    if communicates and any(scan.scan(host.local(x)).all_zero for x in moving):
        return set(parameters)
    waiters = defaultdict(list)
    for parameter in parameters:
        for cause in zeros.waits_for if (zeros := review.gradients[parameter].zeros) else ():
            waiters[cause].append(parameter)
    waiting, causes = set[Tensor](), list(moving)
    while causes:
        found = waiters.pop(causes.pop(), [])
        waiting.update(found)
        causes += found
    return waiting


class ZeroGradient(Check):
    order = 60

    def conclude(self, review: Review) -> None:
        gradients, root = review.gradients, review.root
        if review.trace.provenance.arrival is not None:
            return  # a NaN or Inf makes every gradient meaningless
        zero = [x for x in review.parameters if gradients[x].present and not gradients[x].nonzero]
        routed = healthy.routed(review.idle, review.trace)
        no_token = grouped(zero, lambda x: x in routed or _had_empty_input(review, x))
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
        left_out = healthy.left_out(review.trace) if zero else set()
        zero = [x for x in zero if x not in left_out]  # not_in_optimizer.py reports those
        cancels = grouped(zero, (_cancelling(review, zero) if moving else set()).__contains__)
        fix = "Nothing, if that is the case. Such a bias can be left out, with bias=False."
        review.add("zero_gradient", cancels[True], _CANCELS, fix, severity=WARNING)
        zero = cancels[False]
        sites = {x: zeros.site for x in zero if (zeros := gradients[x].zeros)}
        lines = {x: (site.op, site.place.lines) for x, site in sites.items()}
        for group in grouped(zero, lines.get).values():
            what, where = "the gradient is exactly zero.", {}
            if site := sites.get(group[0]):
                what += f" The zeros come from {site.described.rstrip(',')}."
                where = review.located(site)
            review.add("zero_gradient", group, what, _FIX, **where)
