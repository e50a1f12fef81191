"""A diagnosis leaves no trace."""

import contextlib
import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import suregrad
from setups import Apply, classifier, mlp, zero_nll_backward


def everything(model, optimizer):
    hooks = [{k: dict(v) for k, v in vars(x).items() if "hooks" in k} for x in model.modules()]
    return copy.deepcopy(
        {
            "weights": model.state_dict(),
            "gradients": [x.grad for x in model.parameters()],
            "optimizer": optimizer.state_dict(),
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state()[1],
        }
    ), (hooks, random.getstate(), torch.autograd.backward, list(map(id, model.parameters())))


def assert_same(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, (list, tuple)):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(a):
        assert a.dtype == b.dtype
        assert torch.equal(a, b)
    else:
        assert np.array_equal(a, b)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("ending", ["healthy", "fault", ValueError, KeyboardInterrupt])
def test_everything_is_as_it_was(ending, warm):
    noise = Apply(lambda x: x + random.random() + np.random.rand())
    model, loss, optimizer = classifier(mlp(nn.BatchNorm1d(16), nn.Dropout(), noise).bfloat16())
    model[0].register_forward_hook(lambda *given: None)
    if warm:
        loss().backward()
        optimizer.step()
    before, calls = everything(model, optimizer), []

    def step():
        calls.append(result := loss())
        if len(calls) == 2 and not isinstance(ending, str):
            raise ending
        return result

    context = {"healthy": contextlib.nullcontext(), "fault": zero_nll_backward()}
    with context.get(ending) or pytest.raises(ending):
        assert suregrad.diagnose(model, step, optimizer).ok == (ending == "healthy")
    after = everything(model, optimizer)
    assert_same(before[0], after[0])
    assert before[1] == after[1]


def test_training_afterwards_is_bitwise_the_same():
    def train(diagnosed):
        torch.manual_seed(0)
        model, loss, optimizer = classifier(mlp(nn.Dropout()))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)

        def step():
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        if diagnosed:
            suregrad.preflight(model, step, optimizer)
        for _ in range(3):
            step()
        return model.state_dict(), scaler.state_dict()

    assert_same(train(False), train(True))


def test_the_buffers_of_a_module_beside_the_model():
    model, teacher, x = mlp(), mlp(nn.BatchNorm1d(16)).requires_grad_(False), torch.randn(6, 8)
    before = copy.deepcopy(teacher.state_dict())
    assert suregrad.diagnose(model, lambda: (model(x) - teacher(x)).square().mean()).ok
    assert all(map(torch.equal, before.values(), teacher.state_dict().values()))


def test_a_moving_average_of_the_weights():
    model, loss, optimizer = classifier(mlp())
    average = torch.optim.swa_utils.AveragedModel(model)
    before = copy.deepcopy(average.state_dict())

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        average.update_parameters(model)

    assert suregrad.diagnose(model, step, optimizer).ok
    assert all(map(torch.equal, before.values(), average.state_dict().values()))


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_buffers():
    with pytest.raises(ValueError, match="running_mean is not initialised"):
        suregrad.diagnose(*classifier(mlp(nn.LazyBatchNorm1d(affine=False))))
    model, beside, x = mlp(), nn.LazyBatchNorm1d(affine=False), torch.randn(6, 8)
    assert suregrad.diagnose(model, lambda: beside(model(x)).pow(3).mean()).verified["operation"]


GLOBAL_GENERATOR = np.random.default_rng(1)


def test_generators_that_the_model_holds_or_the_step_reaches():
    model, loss, optimizer = classifier(mlp())
    model[1].noise, enclosed = np.random.default_rng(0), random.Random(2)
    sampler = types.SimpleNamespace(parts={"old": np.random.RandomState(3)})
    tensors, stateless = torch.Generator().manual_seed(4), random.SystemRandom()

    def draw():
        drawn = [model[1].noise.random(), GLOBAL_GENERATOR.random(), enclosed.gauss(0, 1)]
        return [*drawn, sampler.parts["old"].randn(), torch.rand((), generator=tensors).item()]

    def step():
        draws.append(draw())
        return loss() * (2 + stateless.random())

    draws = []
    assert suregrad.diagnose(model, step, optimizer).findings == []
    assert draws[0] != draws[1]
    assert draw() == draws[0]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_compressed_sparse_buffers():
    model, loss, optimizer = classifier(mlp())
    dense, blocks = torch.eye(4), {"bsr": [(2, 2)], "bsc": [(2, 2)], "csr": [], "csc": []}
    for layout, block in blocks.items():
        model.register_buffer(layout, getattr(dense, f"to_sparse_{layout}")(*block))

    def step():
        for buffer in model.buffers():
            buffer.values().mul_(2)
        model.csr.zero_()
        return loss()

    assert suregrad.diagnose(model, step, optimizer).ok
    assert [torch.equal(x.to_dense(), dense) for x in model.buffers()] == [True] * 4


def test_an_enclosing_autocast_block_keeps_no_cast_of_the_trained_weights():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def step():
        torch.clear_autocast_cache()
        return model(x).square().mean()

    with torch.autocast("cpu", torch.bfloat16):
        before = model(x)
        suregrad.diagnose(model, step, optimizer)
        assert torch.equal(model(x), before)
