"""A compiled model is compared with the same model run eagerly."""

import pytest
import torch

import suregrad
from setups import (
    Apply,
    classifier,
    mlp,
    only_error,
)


def miscompiling(factor):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.tanh:
                node.target = lambda x: factor * torch.tanh(x)
        graph.recompile()
        return graph

    return backend


@pytest.mark.parametrize("factor", [torch.nan, 1.5])
def test_a_faulty_compiler(factor):
    torch.compiler.reset()
    model = torch.compile(mlp(Apply(torch.tanh)), backend=miscompiling(factor))
    finding = only_error(classifier(model), "compile_mismatch")
    assert (finding.module, finding.phase) == ("_orig_mod.1", "forward")
    assert finding.cures == {"no compile": "cures it"}


def test_a_compiled_model_is_not_called_verified_without_a_backward_call():
    torch.compiler.reset()
    model = torch.compile(mlp(Apply(torch.tanh)), backend=miscompiling(1.5))
    _, loss, optimizer = classifier(model)

    def step():
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(loss(), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()

    report = suregrad.diagnose(model, step, optimizer)
    assert "compiled model" not in report.verified
    assert [text for text in report.unchecked if text.startswith("the compiled model")]
