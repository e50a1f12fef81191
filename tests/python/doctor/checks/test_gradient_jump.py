"""Gradients that jump and stay, and growth that is healthy."""

import itertools

import pytest
import torch

import suregrad
from setups import Setup, adamw, causal_lm, classifier, language, mlp, with_lora
from ways_in import monitored, run_setup, train, verdicts

JUMP = [("wrong_gradient", "warning")]


def scaled_by(factors):
    """The first layer's gradient is multiplied by each factor in turn, and then by the last."""
    setup, each = classifier(mlp()), itertools.chain(factors, itertools.repeat(factors[-1]))
    setup.model[0].weight.register_hook(lambda gradient: gradient * next(each))
    return setup


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1] * 6 + [1000], JUMP),
        ([1, 1, 1, 1000, 1, 1, 1000], JUMP),
        ([1, 1, 1, 1000, 1000, 1, 1, 1000, 1], []),
        ([1] * 6 + [20], []),
        ([2**power for power in range(14)], []),
        ([1] * 4 + [1e-4] * 6 + [1], []),
    ],
    ids=["jump", "spike and jump", "spikes", "small jump", "growth", "return"],
)
def test_a_monitor_warns_once_of_a_jump_that_stays(factors, expected):
    assert monitored(scaled_by(factors), 16) == expected


def test_the_warning_names_the_step_and_the_parameter():
    setup = scaled_by([1, 1, 1, 1000])
    with suregrad.Monitor(setup.model, setup.optimizer):
        train(setup, 5)
        with pytest.warns(suregrad.TrainingWarning, match=r"(?s)At step 6, 1 parameter.*0\.weight"):
            train(setup)


@pytest.mark.sweep
@pytest.mark.parametrize(("factor", "expected"), [(1000, JUMP), (1, [])])
def test_a_script_that_is_followed_for_long_enough(factor, expected):
    report = run_setup(scaled_by, [1, 1, 1, factor], steps=7)
    assert [x for x in verdicts(report) if x in JUMP] == expected


def test_lora_whose_second_matrix_suddenly_leaves_zero():
    model, loss, optimizer = language(with_lora(causal_lm(num_hidden_layers=1)))
    rates = itertools.chain([1e-9] * 5, itertools.repeat(1e-3))

    def step():
        optimizer.param_groups[0]["lr"] = next(rates)
        return loss()

    assert JUMP[0] not in monitored(Setup(model, step, optimizer), 12)


def test_a_loss_scale_that_jumps_under_a_fused_optimizer():
    model, loss, _ = classifier(mlp())
    optimizer = adamw(model, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_factor=1024.0, growth_interval=5)

    def step():
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()

    assert monitored(Setup(model, step, optimizer), 10) == []
    assert scaler.get_scale() == 1024.0**2
