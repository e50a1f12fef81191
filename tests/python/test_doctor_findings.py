"""Each kind of silent failure is named, at its root, once."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import faults
import suregrad
from setups import (
    Apply,
    Setup,
    adamw,
    answer_batch,
    causal_lm,
    classifier,
    cpu_kernel,
    language,
    mlp,
    tokens_for,
    weighted_answer_loss,
    with_lora,
    zero_nll_backward,
)


def only_error(setup, kind, **options):
    report = suregrad.diagnose(*setup, **options)
    assert not report.ok
    assert [finding.kind for finding in report.errors] == [kind], str(report)
    assert report.findings[0].fix
    return report.findings[0]


class Replacing(TorchDispatchMode):
    """A faulty kernel that is built on the healthy one."""

    def __init__(self, name, kernel):
        super().__init__()
        self.name, self.kernel = name, kernel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kernel = (lambda *a, **k: self.kernel(op, *a, **k)) if self.name in str(op) else op
        return kernel(*args, **(kwargs or {}))


def lora_on_answers():
    model = with_lora(causal_lm())
    tokens, labels, weights = answer_batch(model)
    return Setup(
        model, lambda: weighted_answer_loss(model(tokens).logits, labels, weights), adamw(model)
    )


# ---- Wrong results -------------------------------------------------------------------------------


def test_a_cpu_kernel_that_gives_zero_gradients():
    setup = lora_on_answers()
    with zero_nll_backward():
        finding = only_error(setup, "wrong_result")
    assert (finding.op, finding.phase) == ("aten.nll_loss_backward.default", "backward")
    assert finding.parameters == [n for n, x in setup.model.named_parameters() if x.requires_grad]
    assert "F.cross_entropy(flat" in finding.source[-1]
    assert "float32 [60, 97], strides [97, 1], on cpu" in finding.inputs


def test_a_product_of_the_wrong_dtype_is_blamed_and_not_the_later_nan():
    def bool_product(op, a, b):
        return op(a, b).bool() if getattr(b, "dtype", None) == torch.bool else op(a, b)

    def masked(x):
        return x + (torch.ones_like(x) * (x > 0)).float().sub(1).div(0.0).mul(0)

    with Replacing("aten.mul.Tensor", bool_product):
        finding = only_error(classifier(mlp(Apply(masked))), "wrong_result")
    assert (finding.op, finding.module) == ("aten.mul.Tensor", "1")
    assert "torch.bool" in finding.message


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_kernel_that_skips_a_transposed_parameter(foreach):
    def skipping(op, x, *rest, **options):
        if not foreach:
            return op(x, *rest, **options) if x.is_contiguous() else x
        return op([each if each.is_contiguous() else each.clone() for each in x], *rest, **options)

    model = mlp()
    model[2].weight = nn.Parameter(torch.randn(16, 5).T)
    with Replacing("addcdiv_", skipping):
        finding = only_error(
            classifier(model, optimizer=adamw(model, foreach=foreach)), "wrong_result"
        )
    assert "addcdiv_" in finding.op
    assert (finding.phase, finding.parameters, finding.module) == ("optimizer", ["2.weight"], "2")


@pytest.mark.parametrize(("length", "faulty"), [(16, False), (19, True)])
def test_a_softmax_that_is_wrong_for_some_lengths(length, faulty):
    def without_tail(x, dim, half_to_float):
        terms = x.exp()
        return terms / terms.narrow(dim, 0, x.shape[dim] // 8 * 8).sum(dim, keepdim=True)

    setup = classifier(nn.Sequential(nn.Linear(8, length), nn.Softmax(-1), nn.Linear(length, 5)))
    with cpu_kernel("_softmax", without_tail):
        report = suregrad.diagnose(*setup)
    blamed = [(each.kind, each.op, each.module) for each in report.errors]
    assert blamed == [("wrong_result", "aten._softmax.default", "1")] * faulty


@pytest.mark.parametrize("place", [(-1, slice(None)), (slice(None), -1), (777, slice(None))])
def test_a_huge_product_is_sampled_in_every_row_and_at_its_tails(place):
    def spoilt(op, *given):
        result = op(*given)
        if result.shape == (1500, 9000):
            result[place] *= 1.5
        return result

    model, x = nn.Linear(256, 9000, bias=False), torch.randn(1500, 256)
    with Replacing("aten.mm.", spoilt):
        finding = only_error(Setup(model, lambda: model(x)[0].sum(), None), "wrong_result")
    assert finding.op == "aten.mm.default"


@pytest.mark.sweep
def test_a_sample_of_the_fault_sweep():
    outcomes = list(faults.sweep(torch.float32, every=7))
    assert len(outcomes) > 15
    assert [each for each in outcomes if not each.doctor] == []


def test_a_fault_in_backward_has_the_module_of_its_forward():
    setup = language(causal_lm())
    with faults.Breaking("aten.silu_backward.default", faults.FAULTS["times 1.5"]):
        finding = only_error(setup, "wrong_result")
    assert (finding.module, finding.phase) == ("model.layers.1.mlp.act_fn", "backward")
    assert "1.5 times" in finding.message
    assert "lm_head.weight" not in finding.parameters


# ---- Custom Functions ----------------------------------------------------------------------------


class HiddenKernel(torch.autograd.Function):
    """Computes in NumPy, out of the dispatcher's sight, as an extension would."""

    spoil = staticmethod(lambda gradient: gradient)

    @staticmethod
    def forward(ctx, x, kernel, recurrent_kernel, bias):
        x, a, b, c = (each.detach().numpy() for each in (x, kernel, recurrent_kernel, bias))
        ctx.kept = x, np.tanh(x @ a + np.sin(x) @ b + c)
        return torch.from_numpy(ctx.kept[1].copy())

    @staticmethod
    def backward(ctx, upstream):
        x, y = ctx.kept
        slope = upstream.numpy() * (1 - y * y)
        found = (torch.from_numpy(HiddenKernel.spoil(each.T @ slope)) for each in (x, np.sin(x)))
        return None, *found, torch.from_numpy(slope.sum(0))


class FusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 16) / 4)
        self.recurrent_kernel = nn.Parameter(torch.randn(8, 16) / 4)
        self.bias = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return HiddenKernel.apply(x, self.kernel, self.recurrent_kernel, self.bias)


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (np.zeros_like, "wrong_result"),
        (lambda x: 1.2 * x, "wrong_result"),
        (lambda x: np.ascontiguousarray(x[::-1]), "wrong_result"),
        (lambda x: x * np.nan, "non_finite"),
    ],
)
def test_a_function_with_wrong_weight_gradients(spoil, kind, monkeypatch):
    setup = classifier(nn.Sequential(FusedLayer(), nn.Linear(16, 5)))
    assert suregrad.diagnose(*setup).ok
    monkeypatch.setattr(HiddenKernel, "spoil", staticmethod(spoil))
    finding = only_error(setup, kind)
    assert (finding.op, finding.module, finding.phase) == ("HiddenKernelBackward", "0", "backward")
    assert finding.parameters == ["0.kernel", "0.recurrent_kernel"]


def test_a_library_operator_with_a_wrong_backward():
    @torch.library.custom_op("example::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(
        lambda ctx, upstream: upstream, setup_context=lambda ctx, inputs, output: None
    )
    finding = only_error(classifier(mlp(Apply(square))), "wrong_result")
    assert "square" in finding.op
    assert finding.parameters == ["0.weight", "0.bias"]


# ---- NaN, and its cures --------------------------------------------------------------------------


def test_an_overflow_in_float16_is_blamed_on_the_product():
    model = mlp(Apply(lambda x: (x + 300) * (x + 300)), nn.LayerNorm(16)).half()
    finding = only_error(classifier(model), "non_finite")
    assert (finding.op, finding.module, finding.phase) == ("aten.mul.Tensor", "1", "forward")
    assert finding.cures == {"float32": "cures it"}
    assert model[0].weight.dtype == torch.float16


def test_a_nan_in_backward_alone():
    finding = only_error(classifier(mlp(Apply(lambda x: (x * (x > 0)).abs().sqrt()))), "non_finite")
    assert (finding.module, finding.phase) == ("1", "backward")
    assert finding.parameters == ["0.weight", "0.bias"]


def test_a_nan_in_the_loaded_weights():
    model = mlp()
    model[2].bias.data[1] = torch.nan
    assert "2.bias" in only_error(classifier(model), "non_finite").message


def test_math_attention_cures_a_faulty_fused_kernel_and_float32_does_not():
    setup = language(causal_lm().bfloat16())
    op = "aten._scaled_dot_product_flash_attention_for_cpu.default"
    with faults.Breaking(op, faults.FAULTS["NaN"]):
        finding = only_error(setup, "non_finite")
    assert (finding.op, finding.module) == (op, "model.layers.0.self_attn")
    assert finding.cures == {"float32": "does not cure it", "math attention": "cures it"}
    assert "math attention" in finding.fix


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


# ---- Parameters ----------------------------------------------------------------------------------


def test_reentrant_checkpointing_behind_a_frozen_embedding():
    model = nn.Sequential(
        nn.Embedding(9, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 5)
    )

    def step():
        return model[2](checkpoint(model[1], model[0](torch.arange(4)), use_reentrant=True)).sum()

    with pytest.warns(UserWarning, match="None of the inputs"):
        finding = only_error(Setup(model, step, adamw(model)), "no_gradient")
    assert finding.parameters == ["1.weight", "1.bias"]
    assert "use_reentrant=False" in finding.fix


def test_a_detach():
    finding = only_error(classifier(mlp(Apply(lambda x: x.detach()))), "no_gradient")
    assert (finding.parameters, finding.module) == (["0.weight", "0.bias"], "1")


def test_a_loss_that_is_cut_off_altogether():
    model, step, optimizer = classifier(mlp())
    finding = only_error(Setup(model, torch.no_grad()(step), optimizer), "no_gradient")
    assert len(finding.parameters) == 4


def test_a_factor_of_zero_is_found_although_weight_decay_moves_the_weights():
    model = mlp(Apply(lambda x: x * 0 + 1))
    finding = only_error(
        classifier(model, optimizer=adamw(model, weight_decay=0.5)), "zero_gradient"
    )
    assert (finding.parameters, finding.module) == (["0.weight", "0.bias"], "1")


def test_lora_with_both_matrices_at_zero():
    model = with_lora(causal_lm())
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data.zero_()
    report = suregrad.diagnose(*language(model))
    assert {finding.kind for finding in report.errors} == {"zero_gradient"}
    assert sum(len(finding.parameters) for finding in report.errors) == 16


def test_a_layer_replaced_after_the_optimizer_was_built():
    setup = classifier(mlp())
    setup.model[2] = nn.Linear(16, 5)
    assert only_error(setup, "not_in_optimizer").parameters == ["2.weight", "2.bias"]


def test_norm_weights_that_bfloat16_cannot_move_are_a_warning():
    report = suregrad.diagnose(*language(causal_lm().bfloat16(), lr=1e-3))
    assert report.ok
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("update_lost", "warning")
    assert len(finding.parameters) == 5
    assert all("norm" in name for name in finding.parameters)


def test_updates_that_are_all_lost_are_an_error():
    model = mlp().bfloat16()
    setup = classifier(model, optimizer=torch.optim.SGD(model.parameters(), 1e-9))
    assert len(only_error(setup, "update_lost").parameters) == 4


def test_gradients_cleared_before_the_step():
    model, loss, optimizer = classifier(mlp())

    def step():
        loss().backward()
        optimizer.zero_grad()
        optimizer.step()

    assert "cleared" in only_error(Setup(model, step, optimizer), "update_lost").message


@pytest.mark.parametrize("loss", ["torch", "suregrad", "weighted"])
def test_a_batch_without_labels(loss):
    model = causal_lm()
    tokens, labels = tokens_for(model), torch.full((2, 12), -100)
    step = {
        "torch": lambda: model(tokens, labels=labels).loss,
        "suregrad": lambda: suregrad.cross_entropy(model(tokens).logits.mT, labels),
        "weighted": lambda: weighted_answer_loss(model(tokens).logits, labels, torch.ones(2, 12)),
    }[loss]
    only_error(Setup(model, step, adamw(model)), "no_labels")


# ---- Reports -------------------------------------------------------------------------------------


def test_what_has_no_reference_is_listed():
    report = suregrad.diagnose(*classifier(mlp(Apply(lambda x: torch.fft.fft(x).real)))[:2])
    assert report.ok
    assert any("aten._fft_r2c" in text for text in report.unchecked)
    assert any("no optimizer" in text for text in report.unchecked)


def test_preflight_raises_with_the_report():
    with zero_nll_backward(), pytest.raises(suregrad.PreflightError, match="nll_loss") as caught:
        suregrad.preflight(*classifier(mlp()))
    report = pickle.loads(pickle.dumps(caught.value)).report
    document = json.loads(report.to_json())
    assert (document["version"], document["ok"]) == (1, False)
    assert document["findings"][0]["op"] == report.findings[0].op
    assert not suregrad.Report().ok


@pytest.mark.parametrize(
    ("step", "error", "text"),
    [
        (lambda: torch.ones(3), TypeError, r"shape \[3\]"),
        (lambda: 1.0, TypeError, "a float"),
        (torch.ones(()), TypeError, "must be a function"),
    ],
)
def test_a_step_of_the_wrong_form(step, error, text):
    with pytest.raises(error, match=text):
        suregrad.diagnose(mlp(), step)


def test_the_saved_script_shows_the_fault_with_torch_alone(tmp_path):
    with zero_nll_backward():
        finding = only_error(lora_on_answers(), "wrong_result", save_to=tmp_path)
    source = (tmp_path / "reproduce.py").read_text()
    assert "suregrad" not in source
    names = {"__file__": finding.reproducer}
    with zero_nll_backward(), pytest.raises(SystemExit, match="1"):
        exec(source, names)
    assert subprocess.run([sys.executable, finding.reproducer]).returncode == 0


def test_the_saved_script_of_a_function(tmp_path, monkeypatch):
    monkeypatch.setattr(HiddenKernel, "spoil", staticmethod(np.zeros_like))
    setup = classifier(nn.Sequential(FusedLayer(), nn.Linear(16, 5)))
    script = only_error(setup, "wrong_result", save_to=tmp_path).reproducer
    for status in ("1", "0"):
        with pytest.raises(SystemExit, match=status):
            exec((tmp_path / "reproduce.py").read_text(), {"__file__": script})
        monkeypatch.undo()


def test_layers_kept_in_a_plain_list():
    hidden = [nn.Linear(16, 16)]
    finding = only_error(classifier(mlp(Apply(lambda x: hidden[0](x)))), "not_in_optimizer")
    assert finding.module == "1"
    assert "ModuleList" in finding.fix


def test_a_parameter_of_the_loss_that_no_optimizer_holds_is_a_warning():
    model, step, optimizer = classifier(mlp())
    temperature = nn.Parameter(torch.tensor(1.0))
    report = suregrad.diagnose(model, lambda: step() * temperature, optimizer)
    assert [(x.kind, x.severity) for x in report.findings] == [("not_in_optimizer", "warning")]


def test_a_parameter_beside_the_model_with_a_gradient_of_zeros():
    model, step, optimizer = classifier(mlp())
    offset = nn.Parameter(torch.tensor(1.0))
    optimizer.add_param_group({"params": [offset]})
    only_error(Setup(model, lambda: step() + 0 * offset, optimizer), "zero_gradient")


@pytest.mark.parametrize("cut", [lambda x: x.detach(), lambda x: x.data])
def test_an_argmax_nearby_does_not_make_a_cut_layer_an_idle_expert(cut):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 5)])

        def forward(self, x):
            logits = self.layers[1](cut(self.layers[0](x)))
            self.predictions = logits.argmax(-1)
            return logits

    finding = only_error(classifier(Stack()), "no_gradient")
    assert finding.parameters == ["layers.0.weight", "layers.0.bias"]


def test_one_detach_is_one_finding():
    body, head = mlp(), nn.Linear(5, 5)
    model, x = nn.Sequential(body, head), torch.randn(6, 8)
    setup = Setup(model, lambda: head(body(x).detach()).sum(), adamw(model))
    assert len(only_error(setup, "no_gradient").parameters) == 4


def test_a_gradient_that_dies_in_the_last_step_is_listed():
    factors = iter([1.0, 0.0])
    report = suregrad.diagnose(*classifier(mlp(Apply(lambda x: x * next(factors)))))
    assert [text for text in report.unchecked if "0.weight" in text and "become zero" in text]


def test_a_nan_in_an_unused_row_is_not_blamed_on_the_optimizer():
    model, tokens = nn.Embedding(10, 5), torch.arange(5)
    model.weight.data[9] = torch.nan
    finding = only_error(Setup(model, lambda: model(tokens).sum(), adamw(model)), "non_finite")
    assert "weight held it already" in finding.message


def test_a_nan_in_running_statistics_is_a_warning():
    model = mlp(nn.BatchNorm1d(16))
    model[1].running_var[0] = torch.nan
    report = suregrad.diagnose(*classifier(model))
    assert [(x.severity, x.parameters) for x in report.findings] == [("warning", ["1.running_var"])]


@pytest.mark.parametrize("copies_back", [True, False])
def test_master_weights_whose_first_updates_are_too_small_to_show(copies_back):
    model, loss, _ = classifier(mlp().bfloat16())
    masters = {x: x.detach().float().requires_grad_() for x in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), lr=1e-7)

    def step():
        loss().backward()
        for parameter, master in masters.items():
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for parameter, master in masters.items() if copies_back else ():
            parameter.data.copy_(master.data)

    report = suregrad.diagnose(model, step, optimizer)
    assert [x.kind for x in report.findings] == ([] if copies_back else ["not_in_optimizer"])


def test_a_loss_of_precision_is_not_called_a_factor():
    with Replacing("aten.mm.", lambda op, *args: op(*args).bfloat16().float()):
        finding = only_error(classifier(mlp()), "wrong_result")
    assert "times the right result" not in finding.message


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.PReLU])
def test_gradients_that_choose_between_a_number_and_a_tensor_are_checked(activation):
    report = suregrad.diagnose(*classifier(mlp(activation())))
    assert (report.findings, report.unchecked) == ([], [])
