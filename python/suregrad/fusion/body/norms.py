"""Recognises RMSNorm and LayerNorm, however they are written."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from suregrad._core import argument_checks, torch_private
from suregrad.fusion.body import probing, record
from suregrad.fusion.body.record import Unfit
from suregrad.layers.norm import Norm


class Plan(NamedTuple):
    norm: Norm
    names: tuple[str | None, ...]  # of the weight and the bias
    dtype: torch.dtype  # of the result
    keeps_order: bool = False  # of the input's dimensions in memory, or else it is contiguous

    @property
    def kernel(self) -> str:
        return "LayerNorm" if self.norm.centred else "RMSNorm"

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        weight, bias = (name and getattr(module, name) for name in self.names)
        record.check_tensors([weight, bias])
        if x.is_contiguous() or not self.keeps_order:
            return self.norm.apply(x, weight, bias, self.dtype)
        if x.stride(-1) != 1 or 0 in x.stride():
            raise Unfit("its input is expanded, or its features are not next to each other")
        tokens = list(range(x.ndim - 1))
        order = sorted(tokens, key=x.stride, reverse=True)
        result = self.norm.apply(x.movedim(order, tokens), weight, bias, self.dtype)
        return result.movedim(tokens, order)


def vectors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in torch_private.own_tensors(module).items() if x is not None}


def might_be_norm(module: nn.Module) -> bool:
    """One without parameters shows it only by its name, and is probed like the others."""
    vectors = vectors_of(module).values()
    if torch_private.children(module) or len(vectors) > 2 or any(x.ndim != 1 for x in vectors):
        return False
    return any(True for _ in module.parameters()) or "norm" in type(module).__name__.lower()


def _candidates(
    numbers: list[float], names: list[str]
) -> Iterator[tuple[Norm, tuple[str | None, ...]]]:
    """Epsilon is among the numbers that the module has given to operators.

    It is never 0. A probe cannot tell that from a small one, and a row of zeros would give NaN.
    """
    if not (epsilons := {each for each in numbers if 0 < each < 1}):
        raise Unfit("it has no epsilon, as an RMSNorm or a LayerNorm does")
    for epsilon, offset, centred, order in itertools.product(
        epsilons, (0.0, 1.0), (False, True), itertools.permutations(names)
    ):
        yield Norm(epsilon, offset, centred), (*order, None, None)[:2]


def probe_norm(module: nn.Module, like: Tensor) -> Plan:
    vectors = vectors_of(module)
    if any(x.shape != like.shape[-1:] or x.dtype not in record.DTYPES for x in vectors.values()):
        raise Unfit("its weight is not one value for each feature, in 16 or 32 bits")
    autocast = argument_checks.active_autocast("cpu")
    dtypes = {"": like.dtype} | {name: x.dtype for name, x in vectors.items()}
    plan = _probe(module, like, dict.fromkeys(dtypes, torch.float32), None)
    if autocast is not None or set(dtypes.values()) != {torch.float32}:
        plan = _probe(module, like, dtypes, autocast)  # the dtype, and even epsilon, may differ
    return plan


def _probe(
    module: nn.Module, like: Tensor, dtypes: dict[str, torch.dtype], autocast: torch.dtype | None
) -> Plan:
    """`dtypes` has each vector's by its name, and the input's under ""."""
    values, tokens, width = probing.Values(), probing.token_shape(like), like.shape[-1]
    with probing.apart(autocast):
        # Small rows show epsilon, and large ones all else.
        least = -3 if torch.float16 in dtypes.values() else -7
        sizes = torch.logspace(least, 1, torch.Size(tokens).numel()).view(*tokens, 1)
        x = (
            (values([*tokens, width], torch.float32).detach().add(0.5) * sizes)
            .to(dtypes[""])
            .requires_grad_()
        )
        vectors = {name: values([width], dtype) for name, dtype in dtypes.items() if name}
        numbers: list[float] = []
        found = probing.run(
            probing.replica(module, vectors), x, numbers=numbers, is_first=autocast is None
        )
        exact = {None: None} | {name: each.double() for name, each in vectors.items()}

        def expected(norm: Norm, names: tuple[str | None, ...]) -> Tensor:
            return norm.formula(x.double(), *(exact[name] for name in names))

        with torch.no_grad():
            best = min(
                _candidates(numbers, list(vectors)),
                key=lambda y: probing.error(found, expected(*y)),
            )
        tolerance = max(probing.TOLERANCE[each] for each in (autocast or x.dtype, *dtypes.values()))
        if (
            not probing.error(found, expected(*best)) <= tolerance
            or found.dtype not in record.DTYPES
        ):
            raise Unfit("it is no RMSNorm or LayerNorm over the last dimension")
        probing.check_gradients(found, expected(*best), [x, *vectors.values()], 4 * tolerance)
        keeps_order = _keeps_order(probing.replica(module, vectors), x)
    return Plan(*best, found.dtype, keeps_order)


def _keeps_order(replica: nn.Module, x: Tensor) -> bool:
    """A caller may take a view that only the module's own layout allows."""
    try:
        return not probing.run(replica, x.mT.contiguous().mT).is_contiguous()
    except Unfit:  # it takes only contiguous inputs
        return False
