"""What a case is, and the decorators that put one in the catalogue."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

# The ways to show a program to the doctor: suregrad.diagnose, `suregrad run`, suregrad.Monitor.
ROUTES = ("diagnose", "run", "monitor")
ONE_STEP = ("diagnose", "run")
SEVERAL_STEPS = ("run", "monitor")


@dataclass
class Program:
    """A training script. It gives either `loss` or `step`; both take the batch's number."""

    model: torch.nn.Module
    loss: Callable | None = None  # the forward pass of an ordinary loop
    step: Callable | None = None  # a whole step, with its own backward and optimizer calls
    optimizers: list | None = None  # by default AdamW, on the parameters that require grad
    validate: Callable | None = None  # runs after each step
    around_loop: Callable = contextlib.nullcontext

    def __post_init__(self):
        if self.optimizers is None:
            self.optimizers = [adamw(self.model)]

    def train(self, steps):
        with self.around_loop():
            for number in range(steps):
                if self.step:
                    self.step(number)
                else:
                    descend(self.loss(number), *self.optimizers)
                if self.validate:
                    self.validate()


def adamw(model):
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)


def descend(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


@dataclass(frozen=True)
class Case:
    function: Callable
    kind: str | None  # of the finding that the mistake deserves; None for a healthy program
    routes: tuple[str, ...]  # those that can see the mistake
    needs: tuple[str, ...]  # packages besides torch

    @property
    def name(self):
        return self.function.__name__

    def build(self, wrong):
        torch.manual_seed(0)
        return self.function(wrong) if self.kind else self.function()


CASES: dict[str, Case] = {}


def _registering(kind, routes, needs):
    def register(function):
        if function.__name__ in CASES:
            raise ValueError(f"Two cases are named {function.__name__}.")
        CASES[function.__name__] = Case(function, kind, routes, needs)
        return function

    return register


def mistake(kind, routes=ONE_STEP, needs=()):
    """Registers `function(wrong)`, which builds the mistake or else its corrected twin."""
    return _registering(kind, routes, needs)


def healthy(routes=ROUTES, needs=()):
    """Registers `function()`, which builds a sound program."""
    return _registering(None, routes, needs)
