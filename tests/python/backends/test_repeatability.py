"""On the native backend the bits depend on neither the run, the threads nor the batch."""

import pytest
import torch

from support import DTYPES, gradients_of, random_problem


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "trained", "budget"),
    [
        ((500, 200, 2100), True, None),
        ((900, 40, 2100), True, 4 << 20),
        ((500, 40, 2100), True, 600_000),
        ((70, 200, 7000), False, None),
        ((40_000, 4, 30), True, None),
    ],
    ids=["kept", "chunked", "recomputed", "frozen head", "many tokens"],
)
def test_any_thread_count_gives_the_same_bits(native_runner, dtype, shape, trained, budget):
    input, weight, target = random_problem(*shape, dtype)
    bias = torch.randn(shape[2]).to(dtype).requires_grad_(trained)
    operands = {
        "input": input,
        "linear_weight": weight.requires_grad_(trained),
        "linear_bias": bias,
    }
    options = {"target": target, "token_weight": torch.rand(shape[0]), "memory_budget": budget}
    runs = []
    for threads in (1, 2, 2, 7):
        torch.set_num_threads(threads)
        loss = native_runner.loss(**operands, **options)
        runs.append([loss, *gradients_of(loss, operands).values()])
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 9.0, "label_smoothing": 0.1, "z_loss": 0.1}], ids=str
)
def test_a_tokens_loss_does_not_depend_on_its_batch(native_runner, dtype, options):
    input, weight, target = random_problem(420, 330, 1000, dtype)

    def losses(rows, weight=weight, **more):
        return native_runner.loss(
            input[rows], weight, target[rows], reduction="none", **options, **more
        )

    everything = losses(slice(None))
    order = torch.randperm(420)
    least = native_runner.least_budget(input, weight, target)
    for rows in (order[:1], order[:17], order[:100], order):
        assert torch.equal(losses(rows), everything[rows])
        assert torch.equal(losses(rows, weight.detach()), everything[rows])
        assert torch.equal(losses(rows, memory_budget=least), everything[rows])
