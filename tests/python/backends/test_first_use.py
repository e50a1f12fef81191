"""The known-answer check that comes before a backend's first result."""

import json
import os
from pathlib import Path

import pytest
import torch

import oracle
import suregrad
from support import DTYPES, check_loss, gradients_of, random_problem
from suregrad.backends import first_use
from suregrad.losses import known_answers


@pytest.fixture(autouse=True)
def unchecked():
    first_use.forget()
    yield
    first_use.forget()


def exact_answers():
    problem = known_answers.make_problem(torch.device("cpu"), torch.float64)
    head = {
        name: problem[name].requires_grad_() for name in ("input", "linear_weight", "linear_bias")
    }
    logits = {"input": problem["logits"].requires_grad_(), "linear_weight": None}
    target, upstream = problem["target"], problem["upstream"]
    answers = {}

    def add_gradients(name, result, operands, upstream=None):
        for operand, gradient in gradients_of(
            result, operands, upstream, retain_graph=True
        ).items():
            answers[f"{name}: gradient of {operand}"] = gradient

    options = {**known_answers.HEAD_OPTIONS, **known_answers.LOSS_OPTIONS}
    options.update(weight=problem["weight"], token_weight=problem["token_weight"])
    answers["mean loss"] = oracle.linear_cross_entropy(target=target, **head, **options)
    add_gradients("mean loss", answers["mean loss"], head)
    for name, operands in (("linear_cross_entropy", head), ("cross_entropy", logits)):
        losses = oracle.linear_cross_entropy(target=target, reduction="none", **operands)
        answers[f"{name}: losses"] = losses
        add_gradients(name, losses, operands, upstream)
    add_gradients("frozen head", answers["linear_cross_entropy: losses"], {"input": head["input"]})
    _, entropy, logsumexp, argmax = oracle.token_stats(target=target, **head)
    answers.update(entropy=entropy, logsumexp=logsumexp, argmax=argmax)
    add_gradients("token_stats", entropy + logsumexp, head, upstream)
    return {name: tensor.detach().reshape(-1).tolist() for name, tensor in answers.items()}


def test_the_stored_answers_are_those_of_float64():
    exact = exact_answers()
    if os.environ.get("SUREGRAD_REWRITE_ANSWERS"):
        rounded = {name: [float(f"{x:.10g}") for x in values] for name, values in exact.items()}
        lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in rounded.items()]
        Path(str(known_answers.ANSWERS)).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    stored = known_answers.stored()
    assert list(stored) == list(exact)
    for name, values in exact.items():
        assert stored[name] == pytest.approx(values, rel=1e-9, abs=1e-14), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_runs_once_and_leaves_rng_and_autograd_alone(runner, dtype, monkeypatch):
    solved = []
    solve = known_answers.solve
    monkeypatch.setattr(known_answers, "solve", lambda *given: solved.append(1) or solve(*given))
    problem = random_problem(40, 8, 30, dtype)
    generator = torch.get_rng_state()
    check_loss(runner, *problem, upstream=torch.tensor(64.0))
    check_loss(runner, *problem, reduction="none")
    assert solved == [1]
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
    ids=["inference_mode", "no_grad", "default device", "autocast"],
)
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_it_passes_whatever_mode_the_first_call_is_in(backend, mode):
    input, weight, target = random_problem(10, 8, 30, torch.bfloat16)
    expected = oracle.linear_cross_entropy(input.double(), weight.double(), target)
    with mode():
        loss = suregrad.linear_cross_entropy(input, weight, target, backend=backend)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.fixture
def broken_product():
    """Makes the CPU's matrix product pass its result through a fault."""
    library = torch.library.Library("aten", "IMPL")

    def install(fault):
        library.impl("mm", lambda a, b: fault((a[:, :, None] * b).sum(1)), "CPU")

    yield install
    library._destroy()


@pytest.mark.filterwarnings(
    "ignore:.*[Oo]verriding a previously registered kernel", "ignore:Warning only once"
)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (torch.zeros_like, "gradient of input. is all zeros"),
        (lambda product: product * 1.05, "gradient of input. has a relative error of 0.05"),
        (lambda product: product * torch.nan, "relative error of nan"),
    ],
    ids=["zeros", "scaled", "NaN"],
)
def test_a_faulty_product_is_caught_and_named(broken_product, fault, words):
    broken_product(fault)
    problem = random_problem(10, 8, 30)
    for _ in range(2):
        with pytest.raises(suregrad.BackendError, match=rf'"portable".* cpu .*float32.*{words}'):
            suregrad.linear_cross_entropy(*problem, backend="portable")
    assert suregrad.linear_cross_entropy(*problem, backend="native").isfinite()


@pytest.mark.filterwarnings(
    "ignore:.*[Oo]verriding a previously registered kernel", "ignore:Warning only once"
)
def test_reduced_precision_passes_only_if_the_user_asked_for_it(broken_product):
    broken_product(lambda product: product.half().float())  # TF32 has float16's mantissa
    problem = random_problem(10, 8, 30)
    with pytest.raises(suregrad.BackendError):
        suregrad.linear_cross_entropy(*problem, backend="portable")
    torch.set_float32_matmul_precision("high")
    try:
        assert suregrad.linear_cross_entropy(*problem, backend="portable").isfinite()
    finally:
        torch.set_float32_matmul_precision("highest")
