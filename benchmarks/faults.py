"""Breaks each floating-point operation of a tiny Llama's step in turn, and sees who notices.

Usage: python benchmarks/faults.py [--dtype bfloat16]
"""

import argparse
import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import suregrad


def _one_wrong_row(x: Tensor) -> None:
    """A row in the middle, where a sample of the ends would miss it."""
    row = x[tuple(size // 2 for size in x.shape[:-1])] if x.ndim > 1 else x
    row.copy_(row.flip(0) * 0.5 + row.abs().mean() if row.ndim else row * 0.5)


FAULTS: dict[str, Callable[[Tensor], Any]] = {
    "zeros": Tensor.zero_,
    "times 1.5": lambda x: x.mul_(1.5),
    "one wrong row": _one_wrong_row,
    "NaN": lambda x: x[(0,) * x.ndim].fill_(math.nan),
}


class Breaking(TorchDispatchMode):
    """Stands for a faulty kernel. It is entered first, so the doctor sees only its results."""

    def __init__(self, name: str = "", fault: Callable[[Tensor], Any] = Tensor.zero_) -> None:
        super().__init__()
        self._name, self._fault = name, fault
        self.seen: dict[str, None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        computes = not op.is_view and not any(x in op.__name__ for x in ("empty", "view", "detach"))
        if computes and isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            self.seen[str(op)] = None
            if str(op) == self._name:
                self._fault(first)
        return result


class Training:
    def __init__(self, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(
            vocab_size=101, num_attention_heads=4, num_key_value_heads=2, **sizes
        )
        self.model = transformers.LlamaForCausalLM(config).to(dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.tokens = torch.randint(101, (2, 12))

    def loss(self) -> Tensor:
        return self.model(self.tokens, labels=self.tokens).loss

    def run(self, mode: Any) -> tuple[list[Tensor], list[float]]:
        """The losses and weights after two steps, and the gradient's norm at each."""
        losses, norms = [], []
        for _ in range(2):
            with mode:
                self.optimizer.zero_grad()
                losses.append(self.loss())
                losses[-1].backward()
                self.optimizer.step()
            gradients = [x.grad.flatten() for x in self.model.parameters()]
            norms.append(float(torch.cat(gradients).float().norm()))
        return [*losses, *self.model.parameters()], norms


class Outcome(NamedTuple):
    op: str
    fault: str
    doctor: bool  # its first finding is an error that names this operation
    anomaly: bool  # torch.autograd.detect_anomaly raised
    norm: bool  # a step's gradient norm was zero or not finite


def _anomaly_raises(op: str, fault: Any, dtype: torch.dtype) -> bool:
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        with torch.autograd.detect_anomaly():
            Training(dtype).run(Breaking(op, fault))
        return False
    return True


def sweep(dtype: torch.dtype, every: int = 1) -> Iterator[Outcome]:
    """Leaves out the faults that change nothing, and those that make the optimizer raise."""
    healthy, _ = Training(dtype).run(recorder := Breaking())
    pairs = [(op, name) for op in recorder.seen for name in FAULTS]
    for op, name in pairs[::every]:
        try:
            results, norms = Training(dtype).run(Breaking(op, FAULTS[name]))
        except ArithmeticError:
            continue
        if all(map(torch.equal, results, healthy)):
            continue
        training = Training(dtype)
        with Breaking(op, FAULTS[name]):
            report = suregrad.diagnose(training.model, training.loss, training.optimizer)
        blamed = bool(report.errors) and report.findings[0].op == op
        odd = not all(0 < norm < math.inf for norm in norms)
        yield Outcome(op, name, blamed, _anomaly_raises(op, FAULTS[name], dtype), odd)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    outcomes = list(sweep(getattr(torch, parser.parse_args().dtype)))
    print(f"{len({each.op for each in outcomes})} operations")
    print(f"{'fault':16}{'cases':>8}{'doctor':>8}{'anomaly':>9}{'norm':>8}")
    for name in (*FAULTS, "all"):
        rows = [each for each in outcomes if name in (each.fault, "all")]
        caught = Counter(
            tool for each in rows for tool in Outcome._fields[2:] if getattr(each, tool)
        )
        print(f"{name:16}{len(rows):8}{caught['doctor']:8}{caught['anomaly']:9}{caught['norm']:8}")
    for each in outcomes:
        if not each.doctor:
            print(f"missed: {each.op}, {each.fault}")


if __name__ == "__main__":
    main()
