"""Inputs that are the same with every torch and on every CPU, and a way to record outcomes."""

import warnings

import numpy as np
import torch


def values(seed, *shape, dtype=torch.float32):
    """NumPy has frozen this generator's stream."""
    return torch.tensor(np.random.RandomState(seed).uniform(-1, 1, shape)).to(dtype)


def labels(seed, classes, *shape):
    return torch.tensor(np.random.RandomState(seed).randint(classes, size=shape)).long()


@torch.no_grad()
def filled(module):
    for seed, parameter in enumerate(module.parameters(), start=100):
        parameter.copy_(values(seed, *parameter.shape))
    return module


def flat(result):
    return [result] if isinstance(result, torch.Tensor) else [x for y in result for x in flat(y)]


def with_gradients(result, *leaves):
    """Every tensor of the result, and then each leaf's gradient of a weighted sum of them."""
    parts = flat(result)
    total = sum((x * (2 + values(n, *x.shape))).sum() for n, x in enumerate(parts))
    return [x.detach() for x in (*parts, *torch.autograd.grad(total, leaves))]


def raised(function, *arguments, **keywords):
    """Every class by which the error, or else the warning, can be caught."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            function(*arguments, **keywords)
        except Exception as error:
            return {kind.__name__ for kind in type(error).__mro__ if kind.__name__[0] != "_"}
    raise AssertionError(f"{function} raised nothing")


def keys(document, path=""):
    """The path and the type of every value that is not null, in each object of a JSON document."""
    if isinstance(document, dict):
        return {x for name, value in document.items() for x in keys(value, f"{path}/{name}")}
    if isinstance(document, list):
        objects = [x for x in document if isinstance(x, dict)]
        return {f"{path}: list", *(x for value in objects for x in keys(value, f"{path}[]"))}
    kind = "number" if type(document) in (int, float) else type(document).__name__
    return set() if document is None else {f"{path}: {kind}"}
