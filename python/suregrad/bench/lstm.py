"""The LSTM beside `torch.nn.LSTM`, forward plus backward."""

import copy
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from suregrad.bench import measure
from suregrad.bench.workloads import DTYPES
from suregrad.recurrent.module import LSTM

# Time, batch, input and hidden size.
SHAPES = (
    (5, 1, 128, 256),
    (200, 1, 128, 256),
    (500, 4, 128, 256),
    (100, 32, 128, 256),
    (50, 64, 512, 1024),
)
_TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
_LEAST_SECONDS = 1.0


@dataclass
class Result:
    shape: tuple[int, int, int, int]
    dtype: str
    seconds: float
    torch_seconds: float
    error: float  # the largest of the output's and the gradients', against float64

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds

    @property
    def gflops(self) -> float:
        time, batch, inputs, hidden = self.shape
        return 24 * time * batch * (inputs + hidden) * hidden / self.seconds / 1e9

    @property
    def accurate(self) -> bool:
        return self.error <= _TOLERANCE[self.dtype]


def _passes(layer: nn.Module, x: Tensor, upstream: Tensor) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        output = layer(x)[0]
        return [output.detach(), *torch.autograd.grad(output, [x, *layer.parameters()], upstream)]

    return run


def _measure(shape: Any, dtype: str, repeats: int, device: torch.device, backend: str) -> Result:
    placed = device, DTYPES[dtype]
    ours, theirs = LSTM(*shape[2:], backend=backend).to(*placed), nn.LSTM(*shape[2:]).to(*placed)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.to_native_weights(), strict=True)))
    x = torch.randn(shape[:3]).to(*placed).requires_grad_()
    upstream = torch.randn(*shape[:2], shape[3]).to(*placed)
    contenders = [_passes(layer, x, upstream) for layer in (ours, theirs)]

    wide = [each.detach().cpu().double() for each in (x, upstream)]
    exact = _passes(copy.deepcopy(theirs).cpu().double(), wide[0].requires_grad_(), wide[1])()
    converter = LSTM(*shape[2:]).double()
    converter.from_native_weights(exact[2], exact[3], exact[4], torch.zeros_like(exact[5]))
    pairs = zip(contenders[0](), [*exact[:2], *converter.parameters()], strict=True)
    errors = [measure.relative_error(mine.cpu(), right.detach()) for mine, right in pairs]

    try:
        first = measure.seconds(contenders[1], device)
    except RuntimeError:  # torch 2.4 calls oneDNN even where that has no bfloat16
        contenders[1] = torch.backends.mkldnn.flags(enabled=False)(contenders[1])
        first = measure.seconds(contenders[1], device)
    timed = contenders[:1] if first > measure.SLOW_SECONDS else contenders
    rounds: list[list[float]] = []
    while len(rounds) < repeats or sum(map(sum, rounds)) < _LEAST_SECONDS:
        rounds.append([measure.seconds(each, device) for each in timed])
    mine, *others = map(statistics.median, zip(*rounds, strict=True))
    stock = others[0] if others else first
    return Result(shape, dtype, mine, stock, float(torch.tensor(errors).max()))


def run(repeats: int, device: torch.device, backend: str) -> Iterator[Result]:
    for dtype in _TOLERANCE:
        for shape in SHAPES:
            yield _measure(shape, dtype, repeats, device, backend)
