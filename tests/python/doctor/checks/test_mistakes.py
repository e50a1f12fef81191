"""The doctor on the catalogue of mistakes, their corrected twins and healthy programs."""

import pytest
import torch

from mistakes import CASES
from mistakes.__main__ import main
from mistakes.scoring import examine

MISTAKES = [case for case in CASES.values() if case.kind]
HEALTHY = [case for case in CASES.values() if not case.kind]
# Diagnosing every case takes over a minute, so all but these few are sweeps.
QUICK = {
    "float_causal_mask",
    "next_token_loss_without_shift",
    "softmax_before_cross_entropy",
    "values_clipped_before_unscaling",
    "branch_through_numpy",
    "batch_norm_model_trains_in_eval_mode",
    "freezing_the_backbone_freezes_the_head",
    "masked_lm",
    "contrastive_loss",
    "vq_vae",
}


def by_route(cases):
    return [
        pytest.param(
            case,
            route,
            id=f"{case.name}-{route}",
            marks=[pytest.mark.sweep] * (route != "diagnose" or case.name not in QUICK),
        )
        for case in cases
        for route in case.routes
    ]


def require_packages(case):
    for package in case.needs:
        pytest.importorskip(package)


@pytest.mark.parametrize(("case", "route"), by_route(MISTAKES))
def test_a_mistake_gets_a_finding_of_its_kind(case, route):
    require_packages(case)
    outcome = examine(case, route, wrong=True)
    assert case.kind in outcome.kinds, outcome.text


@pytest.mark.parametrize(("case", "route"), by_route(MISTAKES))
def test_a_corrected_twin_raises_no_alarm(case, route):
    require_packages(case)
    outcome = examine(case, route, wrong=False)
    assert not outcome.false_alarms(case), outcome.text


@pytest.mark.parametrize(("case", "route"), by_route(HEALTHY))
def test_a_healthy_program_raises_no_alarm(case, route):
    require_packages(case)
    outcome = examine(case, route, wrong=False)
    assert not outcome.false_alarms(case), outcome.text


def result_of_training(case, wrong):
    """The weights, buffers and validation loss after three steps, as one vector."""
    program = case.build(wrong)
    program.train(3)
    values = [x.double().flatten() for x in program.model.state_dict().values()]
    if program.validate:
        values.append(torch.tensor([program.validate()], dtype=torch.float64))
    return torch.cat(values)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("case", MISTAKES, ids=lambda case: case.name)
def test_a_mistake_changes_the_result_but_stays_finite(case):
    require_packages(case)
    wrong, twin = result_of_training(case, True), result_of_training(case, False)
    assert wrong.isfinite().all()
    assert torch.equal(twin, result_of_training(case, False))
    assert wrong.shape != twin.shape or (wrong - twin).abs().max() > 1e-5


def test_the_scorer_shows_an_exception_and_goes_on(monkeypatch, capsys):
    def examine_or_fail(case, route, wrong):
        if case.name == "mixup":
            raise RuntimeError("out of memory")
        return examine(case, route, wrong)

    monkeypatch.setattr("mistakes.__main__.examine", examine_or_fail)
    main(["--route", "monitor", "mixup", "metrics_read_as_numbers"])
    failed, passed, *_ = capsys.readouterr().out.splitlines()
    assert "exception (RuntimeError('out of memory'))" in failed
    assert passed.split() == ["metrics_read_as_numbers", "monitor", "clean"]
