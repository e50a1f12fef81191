"""The exceptions and warnings that are suregrad's own."""


class BackendError(RuntimeError):
    """A backend cannot run here, or gave a wrong answer to its first-use check."""


class NoLabelsWarning(UserWarning):
    """A mean was taken over no live token, or over a zero denominator, so nothing is learnt."""


class LogitsMaterializedWarning(UserWarning):
    """A fused model's logits had to be built. They are right, but take their usual memory."""


class NotFusedWarning(UserWarning):
    """A fused model's head is computed without suregrad's kernels."""
