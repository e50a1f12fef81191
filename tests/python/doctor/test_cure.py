"""`preflight(cure=True)` on imitations of reported faults."""

import contextlib
import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import faulty_kernels as faults
import suregrad
from setups import cpu_kernel
from small_training import losses_of, make
from suregrad.doctor import detours

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
CURES = {
    faults.float_times_bool: ("aten.mul.Tensor", "float32"),
    faults.attention_of_nan: (ATTENTION, "decomposition"),
    faults.softmax_of_some_lengths: ("aten._softmax.default", "decomposition"),
    faults.zero_gradient_per_token: ("aten.nll_loss_backward.default", "decomposition"),
    faults.update_skips_strided: ("aten.addcdiv_.default", "contiguous"),
}


@pytest.fixture(autouse=True)
def nothing_stays():
    yield
    left = detours.installed()
    for each in left:
        each.remove()
    assert not left


@contextlib.contextmanager
def cured(setup, *kernels):
    with contextlib.ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(kernel())
        report = suregrad.preflight(*setup, cure=True)
        for each in report.detours:
            stack.enter_context(each)
        yield report


def routes(report):
    return [(x.op, x.via) for x in report.detours]


@pytest.mark.sweep
@pytest.mark.parametrize("fault", CURES, ids=lambda x: x.__name__)
def test_a_fault_is_cured_by_the_cheapest_detour_and_training_follows_the_healthy_curve(fault):
    healthy, setup = losses_of(*make()), make()
    with cured(setup, fault) as report:
        assert (routes(report), report.findings) == ([CURES[fault]], [])
        assert losses_of(*setup) == pytest.approx(healthy, rel=1e-4)
    assert healthy[-1] < healthy[0] / 2


def test_several_faults_are_cured_in_turn_and_reported(capsys):
    healthy, setup = losses_of(*make()), make()
    with cured(setup, *CURES) as report:
        assert routes(report) == list(CURES.values())
        assert losses_of(*setup) == pytest.approx(healthy, rel=1e-4)
    printed = capsys.readouterr().err
    for each in report.detours:
        assert each.cost >= 0
        assert each.calls >= 1
        assert f'suregrad.detour("{each.op}", "{each.via}")' in printed
    assert json.loads(report.to_json())["detours"][0]["via"] == "float32"
    assert routes(pickle.loads(pickle.dumps(report))) == routes(report)

    with contextlib.ExitStack() as next_time:
        for each, fault in zip(report.detours, CURES, strict=True):
            next_time.enter_context(eval(each.line))
            next_time.enter_context(fault())
        assert losses_of(*make()) == pytest.approx(healthy, rel=1e-4)


def test_a_fault_inside_another_kernel_is_found_and_cured():
    """The trace first sees _safe_softmax, whose kernel and decomposition both call _softmax."""
    with sdpa_kernel(SDPBackend.MATH):
        healthy, setup = losses_of(*make()), make()
        with cured(setup, faults.softmax_of_some_lengths) as report:
            assert routes(report) == [CURES[faults.softmax_of_some_lengths]]
            assert losses_of(*setup) == pytest.approx(healthy, rel=1e-4)


def test_a_fault_inside_a_detour_is_cured_too():
    healthy, setup = losses_of(*make()), make()
    with cured(setup, faults.attention_of_nan, faults.doubled_logsumexp) as report:
        assert [x.op for x in report.detours] == ["aten.logsumexp.default", ATTENTION]
        assert losses_of(*setup) == pytest.approx(healthy, rel=1e-4)


def test_a_nan_in_16_bits_is_cured_by_float32():
    healthy, setup = losses_of(*make(torch.bfloat16)), make(torch.bfloat16)
    with cured(setup, faults.gelu_of_nan_in_16_bits) as report:
        assert routes(report) == [("aten.gelu.default", "float32")]
        assert losses_of(*setup) == pytest.approx(healthy, rel=0.02)


def test_a_faulty_compiled_graph_is_run_eagerly():
    healthy, setup = losses_of(*make()), make(compiler=faults.compiler_of_nan)
    with cured(setup) as report:
        assert routes(report) == [("torch.compile", "eager")]
        assert losses_of(*setup) == pytest.approx(healthy, rel=1e-4)
    assert setup[1]().isnan()


def test_a_healthy_step_gets_no_detour():
    with cured(make()) as report:
        assert (report.detours, report.share) == ([], 1)


def test_what_no_detour_cures_raises_and_leaves_nothing_installed():
    model, step, optimizer = make()
    model.head.register_forward_pre_hook(lambda module, args: args[0].exp())
    with faults.float_times_bool(), faults.wrong_exponential():
        with pytest.raises(suregrad.PreflightError) as caught:
            suregrad.preflight(model, step, optimizer, cure=True)
        assert (torch.ones(2) * torch.ones(2, dtype=torch.bool)).dtype == torch.bool
    first, second = caught.value.report.errors[:2]
    assert (first.op, first.cures["the detour via float32"]) == ("aten.mul.Tensor", "cures it")
    assert (second.kind, second.op) == ("wrong_result", "aten.exp.default")
    assert "calls aten.exp.default again" in second.cures["the detour via decomposition"]
    assert "No detour cures it, so avoid this operation" in second.fix
    assert not caught.value.report.detours


def test_a_mistake_of_the_script_is_not_hidden_by_a_cure():
    model, step, optimizer = make()
    model.head = nn.Linear(8, 23)
    with faults.zero_gradient_per_token(), pytest.raises(suregrad.PreflightError) as caught:
        suregrad.preflight(model, step, optimizer, cure=True)
    assert [x.kind for x in caught.value.report.errors] == ["wrong_result", "not_in_optimizer"]


def test_an_overflow_is_no_fault_of_a_kernel():
    model, step, optimizer = make(torch.float16)
    model.head.register_forward_pre_hook(lambda module, args: (args[0] + 300) * (args[0] + 300))
    with pytest.raises(suregrad.PreflightError) as caught:
        suregrad.preflight(model, step, optimizer, cure=True)
    (finding,) = caught.value.report.errors
    assert finding.kind == "non_finite"
    assert finding.cures["the detour via float32"] == "does not cure it"


def test_a_strided_kernel_that_the_step_does_not_use_misleads_no_check():
    def add_(x, other, *, alpha=1):
        return torch.add(x, other, alpha=alpha, out=x) if x.is_contiguous() else x

    with cured(make(), lambda: cpu_kernel("add_.Tensor", add_)) as report:
        assert report.verified["gradient slope"] == 6


def test_the_overflows_of_a_grad_scaler_get_no_detour():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)), torch.randn(6, 8)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**20)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    with cured((model, step, optimizer)) as report:
        assert not report.detours


def test_a_step_that_raises_leaves_nothing_installed():
    model, step, optimizer = make()

    def failing():
        step()
        raise KeyError("mine")

    with faults.float_times_bool(), pytest.raises(KeyError, match="mine"):
        suregrad.preflight(model, failing, optimizer, cure=True)
