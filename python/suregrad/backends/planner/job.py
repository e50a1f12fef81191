"""A call of a loss as the planner sees it: shapes, dtypes, what needs a gradient, the budget."""

from typing import NamedTuple

import torch

# The upstream gradient that backward will be given.
SCALAR = "scalar"  # one number, for a mean or a sum
PER_TOKEN = "per token"  # one number a token, for reduction="none"
PER_STATISTIC = "per statistic"  # one number for each statistic of each token
KNOWN = "known"  # backward has been given it already, and runs forward again

# Whether the gradient needs the logits themselves. That of the cross-entropy and the logsumexp is a
# multiple of the softmax, so exponentials will do. That of label smoothing or the entropy is not.
NEVER, MAYBE, ALWAYS = "never", "maybe", "always"

# A gradient that sums few tokens, or has few entries, can cancel to almost nothing, and the errors
# of 16-bit operands would not average out in it. Such small products run in float32.
LEAST_16_BIT_TOKENS, LEAST_16_BIT_VOCAB = 32, 256


class Job(NamedTuple):
    backend: str
    on_cpu: bool
    tokens: int  # ignored ones too
    hidden: int
    vocab: int
    input_dtype: torch.dtype
    weight_dtype: torch.dtype | None  # None: the input holds the logits
    bias_dtype: torch.dtype | None
    precision: torch.dtype  # of the operands, after autocast
    multiplies_16_bits: bool  # the device multiplies at that precision, and sums in float32
    softcap: bool
    needs_input: bool
    needs_weight: bool
    needs_bias: bool
    upstream: str
    needs_logits: str
    budget: int
    # These two are known once the labels have been read, so no output's shape depends on them.
    live: int | None = None  # the tokens that are not ignored
    has_offset: bool = True  # the head's rows may have a large part in common


def is_tiled(job: Job) -> bool:
    """Whether the backend follows our tiling. The C library stands alone, and tiles by itself."""
    return job.backend not in ("native", "reference")


def trains_head(job: Job) -> bool:
    return job.needs_weight or job.needs_bias


def needs_gradients(job: Job) -> bool:
    return job.needs_input or trains_head(job)


def computed_tokens(job: Job) -> int:
    """Ignored tokens are dropped if the host knows their number. The kernel skips given logits."""
    if job.live is None or (job.weight_dtype is None and job.backend == "gpu"):
        return job.tokens
    return job.live


def logit_size(job: Job) -> int:
    """The bytes of a logit, and of every sum."""
    return 8 if job.input_dtype == torch.float64 else 4


def operand_dtype(job: Job) -> torch.dtype:
    """What a tiled backend's matrix products take."""
    if (
        job.multiplies_16_bits
        and job.vocab >= LEAST_16_BIT_VOCAB
        and computed_tokens(job) >= LEAST_16_BIT_TOKENS
    ):
        return job.precision
    return torch.float64 if job.input_dtype == torch.float64 else torch.float32
