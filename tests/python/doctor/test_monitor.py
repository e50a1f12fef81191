"""Trouble that starts after some healthy steps."""

import warnings

import pytest
import torch

import suregrad
from setups import Apply, Setup, adamw, classifier, mlp, zero_nll_backward
from support import no_garbage_collection


def train(setup, steps):
    for _ in range(steps):
        setup.optimizer.zero_grad()
        setup.step().backward()
        setup.optimizer.step()


@pytest.fixture
def setup():
    return classifier(mlp(Apply(torch.tanh)))


def stopped(setup, steps):
    """The finding of the last of these steps, after the others have passed."""
    train(setup, steps - 1)
    with pytest.raises(suregrad.TrainingError) as caught:
        train(setup, 1)
    return caught.value.report.findings[0]


def test_a_nan_never_reaches_the_weights(setup):
    with suregrad.Monitor(setup.model, setup.optimizer):
        train(setup, 4)
        before = [x.detach().clone() for x in setup.model.parameters()]
        setup.model[0].bias.register_hook(lambda gradient: gradient / 0)
        finding = stopped(setup, 1)
    assert (finding.kind, finding.parameters) == ("non_finite", ["0.bias"])
    assert all(map(torch.equal, before, setup.model.parameters()))


@pytest.mark.parametrize(
    ("function", "kind"), [(lambda x: x * 0 + 1, "zero_gradient"), (torch.detach, "no_gradient")]
)
@pytest.mark.parametrize(("every", "patience"), [(1, 3), (2, 2)])
def test_gradients_that_die(setup, function, kind, every, patience):
    with suregrad.Monitor(setup.model, setup.optimizer, every=every, patience=patience):
        train(setup, 4)
        setup.model[1].function = function
        finding = stopped(setup, every * (patience - 1) + 1)
    assert (finding.kind, finding.parameters) == (kind, ["0.weight", "0.bias"])


def test_a_gap_shorter_than_the_patience_is_forgiven(setup):
    with suregrad.Monitor(setup.model, setup.optimizer):
        for _ in range(3):
            with zero_nll_backward():
                train(setup, 2)
            train(setup, 1)
        with zero_nll_backward():
            assert stopped(setup, 3).kind == "zero_gradient"


class Inheriting(torch.optim.AdamW):
    """Once an AdamW has been made, torch runs the hooks around its step as well as this one."""

    def step(self, closure=None):
        return super().step(closure)


class Reevaluating(torch.optim.AdamW):
    def step(self, closure):
        closure(), closure()
        return super().step(closure)


def test_a_step_that_calls_its_parents_counts_once(setup):
    setup = setup._replace(optimizer=Inheriting(setup.model.parameters()))
    with suregrad.Monitor(setup.model, setup.optimizer), zero_nll_backward():
        assert stopped(setup, 3).message.startswith("At step 3,")
    setup.optimizer.param_groups[0]["lr"] = 1e-15
    with suregrad.Monitor(setup.model, setup.optimizer, every=2):
        assert stopped(setup, 5).kind == "update_lost"


def test_a_step_that_was_wrapped_later_is_still_checked(setup):
    class Wrapped(torch.optim.AdamW):
        def step(self):
            return super().step()

    setup.optimizer.__class__ = Wrapped
    with suregrad.Monitor(setup.model, setup.optimizer), zero_nll_backward():
        assert stopped(setup, 3).kind == "zero_gradient"


def test_a_step_that_calls_its_closure_again_counts_once(setup):
    optimizer = Reevaluating(setup.model.parameters())

    def closure():
        optimizer.zero_grad()
        setup.step().backward()

    with suregrad.Monitor(setup.model, optimizer), zero_nll_backward():
        optimizer.step(closure)
        optimizer.step(closure)
        with pytest.raises(suregrad.TrainingError, match="At step 3,"):
            optimizer.step(closure)


def test_a_first_layer_that_is_dropped_now_and_then_only_warns():
    layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    optimizer, x = torch.optim.AdamW(layers.parameters()), torch.randn(3, 4)

    def drop_at_times():
        for dropped in (0, 1, 0, 1, 1, 1, 0):
            optimizer.zero_grad()
            layers[1](x if dropped else layers[0](x)).sum().backward()
            optimizer.step()

    with suregrad.Monitor(layers, optimizer), pytest.warns(suregrad.TrainingWarning):
        drop_at_times()


def test_an_idle_expert_that_was_added_later_only_warns():
    experts = torch.nn.ModuleList([torch.nn.Linear(4, 4)])
    model, x = torch.nn.ModuleDict({"experts": experts}), torch.randn(3, 4)
    setup = Setup(model, lambda: experts[0](x).sum(), adamw(model))
    with suregrad.Monitor(model, setup.optimizer):
        experts.append(torch.nn.Linear(4, 4))
        setup.optimizer.add_param_group({"params": experts[1].parameters()})
        with pytest.warns(suregrad.TrainingWarning, match="experts.1.weight") as caught:
            train(setup, 5)
    assert len(caught) == 1


def test_updates_that_get_lost(setup):
    with suregrad.Monitor(setup.model, setup.optimizer):
        train(setup, 4)
        setup.optimizer.param_groups[0]["lr"] = 1e-15
        assert stopped(setup, 3).kind == "update_lost"


def test_close_removes_the_hooks(setup):
    suregrad.Monitor(setup.model, setup.optimizer).close()
    setup.model[1].function = lambda x: x * torch.nan
    train(setup, 1)
    assert setup.model[0].weight.isnan().all()


@pytest.mark.parametrize("options", [{"every": 0}, {"patience": 1.5}])
def test_bad_options(setup, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        suregrad.Monitor(setup.model, setup.optimizer, **options)


@pytest.mark.parametrize("dropped", [False, True])
def test_one_batch_is_suspect_only_while_a_loader_has_more(setup, dropped):
    loader = torch.utils.data.DataLoader(range(4))
    loader.cycle = loader
    with no_garbage_collection():
        if dropped:
            del loader
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with suregrad.Monitor(setup.model, setup.optimizer):
                train(setup, 5)
    assert ["very same batch" in str(x.message) for x in caught] == [True] * (not dropped)


def test_a_learning_rate_that_stays_at_zero_gives_one_warning(setup):
    with suregrad.Monitor(setup.model, setup.optimizer):
        for rate, steps in [(0, 2), (1e-3, 1), (0, 2)]:
            setup.optimizer.param_groups[0]["lr"] = rate
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                train(setup, steps)
        with pytest.warns(suregrad.TrainingWarning, match="learning rate of 0") as caught:
            train(setup, 5)
    assert len(caught) == 1
