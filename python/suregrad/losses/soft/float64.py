"""Soft-target losses in NumPy's float64. The first-use check and the doctor compare with them."""

from typing import Any, NamedTuple

import numpy as np

Array = Any


def capped(z: Array, softcap: float) -> tuple[Array, Array]:
    """The logits after the softcap, and its slope."""
    if not softcap:
        return z, 1.0
    return softcap * np.tanh(z / softcap), 1 / np.cosh(np.clip(z / softcap, -300, 300)) ** 2


def _logsumexp(z: Array, given: Array) -> Array:
    if given is not None:
        return given[:, None]
    top = z.max(1, keepdims=True)
    return top + np.log(np.exp(z - top).sum(1, keepdims=True))


def _times(weight: Array, log: Array) -> Array:
    """0 * log(0) is 0."""
    return weight * np.where(weight == 0, 0, log)


class Float64Target(NamedTuple):
    """One of the first three is given."""

    ids: Array = None  # [tokens, K], with -1 for none
    probabilities: Array = None  # [tokens, vocab], smoothed and times the class weights
    teacher: Array = None  # its logits, [tokens, vocab]
    kind: str = "kl"
    beta: float = 0.5
    z_loss: float = 0.0


class Float64Rows:
    """The statistics of logits `z`, [tokens, vocab], under their names in SoftStats.

    If `z` holds only some entries, each token's logsumexp is given, and only the gradient holds.
    """

    def __init__(
        self, z: Array, target: Float64Target, logsumexp: Array = None, of_teacher: Array = None
    ) -> None:
        self._target, self.logsumexp = target, _logsumexp(z, logsumexp)
        self._log_t = target.teacher
        if target.teacher is not None:
            self._log_t = target.teacher - _logsumexp(target.teacher, of_teacher)
        self.log_p = z - self.logsumexp
        self._p = p = np.exp(self.log_p)
        self.entropy = -_times(p, self.log_p).sum(1)
        self.mean_logit, self.log_sum_squares = z.mean(1), np.log((p * p).sum(1))
        self.logprobs = np.zeros((len(z), 0))
        if target.ids is not None:
            chosen = np.take_along_axis(self.log_p, np.maximum(target.ids, 0), 1)
            self.logprobs = np.where(target.ids >= 0, chosen, 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            terms, self._slope_of_loss = self._loss()
        self.loss = terms.sum(1) + target.z_loss * self.logsumexp[:, 0] ** 2

    def _loss(self) -> tuple[Array, Array]:
        """Each entry's term of the loss, and the loss's gradient with respect to `log_p`."""
        target, s, log_s = self._target, self._p, self.log_p
        if target.probabilities is not None:
            return -_times(target.probabilities, log_s), -target.probabilities
        if target.teacher is None:
            return np.zeros_like(s), np.zeros_like(s)
        log_t = self._log_t
        t, beta = np.exp(log_t), target.beta
        if target.kind == "kl":
            return _times(t, log_t - log_s), -t
        if target.kind == "reverse_kl":
            return (_times(s, log_s - log_t),) * 2
        log_m = np.logaddexp(np.log(beta) + log_t, np.log1p(-beta) + log_s)
        own = (1 - beta) * _times(s, log_s - log_m)
        return own + beta * _times(t, log_t - log_m), own

    @property
    def likelier(self) -> Array:
        """The student's probabilities, or the teacher's where those are larger."""
        return self._p if self._log_t is None else np.maximum(self._p, np.exp(self._log_t))

    def gradient(self, loss: Array, entropy: Array, logprobs: Array, total: Array = None) -> Array:
        """Of the sum of those statistics times these coefficients, with respect to `z`.

        For some entries alone, `total` is the sum over all of the gradient with respect to `log_p`.
        """
        loss, entropy = np.reshape(loss, (-1, 1)), np.reshape(entropy, (-1, 1))
        of_log_p = loss * self._slope_of_loss - entropy * _times(self._p, self.log_p)
        if (ids := self._target.ids) is not None:
            rows = np.arange(len(ids))[:, None]
            np.add.at(of_log_p, (rows, np.maximum(ids, 0)), np.where(ids >= 0, logprobs, 0))
        of_logsumexp = 2 * self._target.z_loss * loss * self.logsumexp
        total = of_log_p.sum(1) if total is None else total
        return of_log_p + self._p * (of_logsumexp - total[:, None])
