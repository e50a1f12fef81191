"""The doctor's verdicts, errors and reports, on healthy and on faulty steps."""

import json
import tempfile
from pathlib import Path

import torch
from fixed import filled, keys, labels, raised
from torch import nn
from torch.nn import functional as F

import suregrad

tokens, results, reports = labels(0, 11, 9), {}, {}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, input):
        return 2 * input

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient


def setup(change=lambda x: x, target=tokens[1:], trained=slice(None), lr=0.01):
    model = filled(nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)))
    optimizer = torch.optim.SGD(model[trained].parameters(), lr=lr)

    def step():
        return F.cross_entropy(model[1](change(model[0](tokens[:-1]))), target, reduction="sum")

    return model, step, optimizer


def record(name, report):
    """What a program acts on: the verdict, and the first error."""
    reports[name] = report
    causes = [[x.kind, x.op, x.module, x.phase, x.parameters] for x in report.errors[:1]]
    results[name] = [report.ok, causes, keys(json.loads(report.to_json()))]


record("healthy", suregrad.preflight(*setup(), steps=1))
record("no optimizer", suregrad.diagnose(*setup()[:2]))
record("zero_gradient", suregrad.diagnose(*setup(lambda x: 0 * x + 1)))
record("no_gradient", suregrad.diagnose(*setup(torch.Tensor.detach)))
record("not_in_optimizer", suregrad.diagnose(*setup(trained=0)))
record("update_lost", suregrad.diagnose(*setup(lr=1e-30)))
record("no_labels", suregrad.diagnose(*setup(target=torch.full((8,), -100))))
record("non_finite", suregrad.diagnose(*setup(torch.log)))
with tempfile.TemporaryDirectory() as folder:
    record("wrong_result", suregrad.diagnose(*setup(Doubled.apply), save_to=folder))
    results["reproducer"] = Path(reports["wrong_result"].findings[0].reproducer).name

model, step, optimizer = setup(trained=0)
results["preflight"] = raised(suregrad.preflight, model=model, step=step, optimizer=[optimizer])
results["raise_on_error"] = raised(reports["no_labels"].raise_on_error)
model[1].weight = model[0].weight
record("good plan", suregrad.check_sharding(model, [["0", "1"]]))
record("bad plan", suregrad.check_sharding(model, plan=["0", "1"]))


def monitored(model, step, optimizer):
    """The number of steps that were taken, and why no more."""
    with suregrad.Monitor(model, optimizer, every=1, patience=2):
        for count in range(4):
            optimizer.zero_grad()
            step().backward()
            try:
                optimizer.step()
            except suregrad.TrainingError as error:
                return [count, error.report.findings[0].kind]
    return [4, None]


results["Monitor"] = [monitored(*setup(x)) for x in (torch.tanh, torch.log, lambda x: 0 * x + 1)]
own = suregrad.Report([suregrad.Finding("mine", "warning", "a", "b", ["c"])], verified={"file": 1})
record("a report of one's own", own)
