"""A whole training step of a language model, after `fuse(model, layers=True)` and in PyTorch."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad.bench import measure

PEERS = "eager", "compile", "onednn"
# The shape of SmolLM2-135M.
_SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
_SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # both sides round in every layer
_CPU = torch.device("cpu")


class Workload(NamedTuple):
    lora: bool
    dtype: torch.dtype
    tokens: tuple[int, int] = 4, 384
    layers: int = _SIZES["num_hidden_layers"]


WORKLOADS = {
    "step-lora-fp32": Workload(True, torch.float32),
    "step-full-fp32": Workload(False, torch.float32),
    "step-lora-bf16": Workload(True, torch.bfloat16),
}


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    extra_bytes: int | None  # the most that a step adds to the weights and the optimizer's state
    gradient_error: float  # from the first peer's gradients
    accurate: bool


class _OneDNNLinear(torch.autograd.Function):
    """torch's eager float32 products go to MKL or OpenBLAS. These go to oneDNN."""

    @staticmethod
    def product(x: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # type: ignore[no-any-return]

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _OneDNNLinear.product(x, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), product = ctx.saved_tensors, _OneDNNLinear.product
        of_x = product(upstream, weight.t()) if ctx.needs_input_grad[0] else None
        rows = upstream.flatten(0, -2).t()
        return of_x, None if x is None else product(rows.contiguous(), x.flatten(0, -2).t())


def _with_onednn(model: Any) -> Any:
    for each in model.modules():
        if type(each) is nn.Linear and each.bias is None and min(each.weight.shape) > 64:
            each.forward = functools.partial(lambda w, x: _OneDNNLinear.apply(x, w), each.weight)
    return model


def _model(workload: Workload) -> Any:
    try:
        import peft
        import transformers
    except ImportError as error:
        raise ValueError(f"A whole step needs transformers and peft: {error}") from None
    torch.manual_seed(0)
    sizes = {**_SIZES, "num_hidden_layers": workload.layers}
    config = transformers.AutoConfig.for_model(
        "llama", **sizes, tie_word_embeddings=True, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(workload.dtype).train()  # type: ignore[no-untyped-call]
    if not workload.lora:
        return model
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))


class _Trainer:
    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model, self.tokens = model, tokens
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def backward(self) -> None:
        self.model(input_ids=self.tokens, labels=self.tokens).loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.backward()
        self.update()


def _is_hopeless(dtype: torch.dtype) -> bool:
    """Without instructions for `dtype`, a step in torch would take many minutes."""

    def seconds(of: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=of)
        return min(measure.seconds(lambda: x @ x, _CPU) for _ in range(3))

    return dtype != torch.float32 and seconds(dtype) > 8 * seconds(torch.float32)


def run(
    workload: Workload, fuse: Callable[[Any], Any], peers: Sequence[str], repeats: int
) -> Iterator[Row]:
    """The peers come first, and suregrad last. `fuse` makes its model from a stock one.

    Where torch is hopeless in the workload's dtype, the peers and one more suregrad use float32.
    """
    stock = _model(workload)
    tokens = torch.randint(_SIZES["vocab_size"], workload.tokens)
    makers: dict[str, Any] = {
        "eager": lambda x: x,
        "compile": torch.compile,
        "onednn": _with_onednn,
    }
    if _is_hopeless(workload.dtype):
        makers["suregrad"] = fuse
        models = {
            f"{x}-fp32": makers[x](copy.deepcopy(stock).float()) for x in (*peers, "suregrad")
        }
    else:
        models = {x: makers[x](copy.deepcopy(stock)) for x in peers}
    models["suregrad"] = fuse(stock)
    trainers = {name: _Trainer(model, tokens) for name, model in models.items()}
    errors, expected = {}, None
    for name, trainer in trainers.items():
        trainer.backward()
        found = torch.cat([each.grad.flatten() for each in trainer.trained]).float()
        expected = found if expected is None else expected
        errors[name] = measure.relative_error(found, expected)
        trainer.update()
    peaks = [measure.peak_bytes(each.step, _CPU)[1] for each in trainers.values()]
    turns = [[measure.seconds(x.step, _CPU) for x in trainers.values()] for _ in range(repeats)]
    for name, peak, times in zip(trainers, peaks, zip(*turns, strict=True), strict=True):
        accurate = errors[name] <= _TOLERANCE[workload.dtype]
        yield Row(name, statistics.median(times), peak, errors[name], accurate)
