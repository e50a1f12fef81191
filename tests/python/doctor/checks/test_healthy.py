"""Healthy training, in which much looks ill: the doctor must find no error."""

import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import suregrad
from mistakes.scoring import SCRIPT_KINDS
from setups import Apply, Setup, adamw, causal_lm, classifier, language, mlp, tokens_for, with_lora

SETUPS = {}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def setup(function):
    SETUPS[function.__name__] = function
    return function


def needs(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return kind


def device():
    return torch.get_default_device().type


SETUPS.update(
    llama=lambda: language(causal_lm()),
    llama_in_bfloat16=lambda: language(causal_lm().bfloat16(), lr=1e-2),
    tied_gpt2_with_dropout=lambda: language(causal_lm("gpt2")),
    gemma3=lambda: language(causal_lm(needs("gemma3_text"), head_dim=8, sliding_window=4)),
    gemma2_with_softcaps=lambda: language(causal_lm("gemma2", head_dim=8)),
    mixture_of_experts=lambda: language(
        causal_lm("mixtral", num_local_experts=32, output_router_logits=True)
    ),
    lora=lambda: language(with_lora(causal_lm(), lora_dropout=0.1)),
    dora=lambda: language(with_lora(causal_lm(), use_dora=True)),
    fused_adamw=lambda: language(causal_lm(), fused=True),
    foreach_adamw=lambda: language(causal_lm(), foreach=True, amsgrad=True),
    dropout=lambda: classifier(mlp(nn.ReLU(), nn.Dropout(0.3))),
    float64=lambda: classifier(mlp(nn.GELU(), nn.LayerNorm(16)).double()),
)


@setup
def padded_batch_with_eager_attention():
    model = causal_lm(attn_implementation="eager")
    tokens, mask = tokens_for(model), torch.ones(2, 12, dtype=torch.int64)
    mask[0, :5] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return Setup(model, lambda: model(tokens, mask, labels=labels).loss, adamw(model))


@setup
def autocast():
    model, step, optimizer = language(causal_lm())
    return Setup(model, torch.autocast(device(), torch.bfloat16)(step), optimizer)


def scaled(**options):
    model, loss, optimizer = classifier(mlp())
    optimizer, scaler = adamw(model, **options), torch.amp.GradScaler(device(), init_scale=2.0**24)

    def step():
        optimizer.zero_grad()
        scaler.scale(torch.autocast(device(), torch.float16)(loss)()).backward()
        scaler.step(optimizer)
        scaler.update()

    return Setup(model, step, optimizer)


@setup
def grad_scaler_with_one_micro_batch_a_call():
    model, loss, optimizer = classifier(mlp())
    scaler, calls = torch.amp.GradScaler(device(), init_scale=2.0**21), itertools.count(1)

    def step():
        scaler.scale(torch.autocast(device(), torch.float16)(loss)()).backward()
        if next(calls) % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return Setup(model, step, optimizer)


SETUPS.update(grad_scaler=scaled, grad_scaler_with_fused_adamw=lambda: scaled(fused=True))


def checkpointed(reentrant):
    model = causal_lm(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return language(model)


SETUPS.update(
    checkpointing=lambda: checkpointed(False), reentrant_checkpointing=lambda: checkpointed(True)
)


@setup
def accumulation_with_clipping():
    model, loss, optimizer = language(causal_lm())

    def step():
        for _ in range(3):
            (loss() / 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return Setup(model, step, optimizer)


@setup
def lora_warming_up_from_zero():
    model, loss, optimizer = language(with_lora(causal_lm()))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)

    def step():
        loss().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)

    return Setup(model, step, optimizer)


@setup
def cnn_with_batch_norm():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    layers += nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    return classifier(model, (4, 3, 12, 12), optimizer)


def recurrent(kind):
    layer = kind(8, 16, num_layers=2, batch_first=True)
    return classifier(
        nn.Sequential(layer, Apply(lambda x: x[0][:, -1]), nn.Linear(16, 5)), (3, 7, 8)
    )


SETUPS.update(lstm=lambda: recurrent(nn.LSTM), gru=lambda: recurrent(nn.GRU))


@setup
def encoder_with_an_infinite_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    x, mask = torch.randn(2, 6, 8), torch.full((6, 6), -torch.inf).triu(1)
    return Setup(layer, lambda: F.mse_loss(layer(x, mask), x.flip(0)), adamw(layer))


@setup
def sparse_embedding():
    model, tokens = nn.Embedding(500, 8, sparse=True), torch.randint(500, (9,))
    optimizer = torch.optim.SparseAdam(model.parameters())
    return Setup(model, lambda: model(tokens).square().mean(), optimizer)


@setup
def two_optimizers():
    model, step, _ = classifier(mlp())
    return Setup(model, step, [adamw(model[0]), torch.optim.RMSprop(model[2].parameters())])


@setup
def lbfgs():
    model = mlp()
    return classifier(model, optimizer=torch.optim.LBFGS(model.parameters(), max_iter=2))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (4 * x).round() / 4)
    backward = staticmethod(lambda ctx, upstream: upstream)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, upstream: 3 * upstream * ctx.saved_tensors[0] ** 2)


def into_empty(x):
    return torch.empty_like(x).copy_(x.tanh())


SETUPS.update(
    straight_through_estimator=lambda: classifier(mlp(Apply(StraightThrough.apply))),
    gradient_reversal=lambda: classifier(mlp(Apply(Reversal.apply))),
    custom_function=lambda: classifier(mlp(Apply(Cube.apply))),
    custom_function_in_bfloat16=lambda: classifier(mlp(Apply(Cube.apply)).bfloat16()),
    custom_function_in_a_checkpoint=lambda: classifier(
        mlp(Apply(lambda x: checkpoint(Cube.apply, x, use_reentrant=False)))
    ),
    garbage_in_empty=lambda: classifier(mlp(Apply(into_empty))),
)


@setup
def our_own_losses():
    model = causal_lm()
    tokens, head = tokens_for(model), model.lm_head.weight

    def step():
        hidden = model.model(tokens).last_hidden_state
        loss = suregrad.linear_cross_entropy(hidden, head, tokens, shift=1, softcap=9.0, z_loss=0.1)
        stats = suregrad.token_stats(hidden, head, tokens)
        logits = model.lm_head(hidden).transpose(1, 2)
        return (
            loss
            + stats.entropy.mean()
            + suregrad.cross_entropy(logits, tokens, label_smoothing=0.1)
        )

    return Setup(model, step, adamw(model))


@setup
def compiled_with_dropout():
    return classifier(torch.compile(mlp(nn.GELU(), nn.Dropout(0.1)), backend="aot_eager"))


QUICK = (
    "lora autocast grad_scaler reentrant_checkpointing cnn_with_batch_norm lstm sparse_embedding"
)
QUICK = {*QUICK.split(), "straight_through_estimator", "gradient_reversal", "our_own_losses"}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.sweep] * (x not in QUICK)) for x in SETUPS]
)
def test_no_error(name, where):
    with torch.device(where):
        report = suregrad.diagnose(*SETUPS[name]())
    assert report.ok, str(report)
    assert not SCRIPT_KINDS & {finding.kind for finding in report.findings}, str(report)
    assert report.verified["operation"] > 10
    assert not [text for text in report.unchecked if " failed (" in text], str(report)


@pytest.mark.parametrize("name", ["llama", "lora", "cnn_with_batch_norm", "our_own_losses"])
@pytest.mark.sweep
def test_everything_is_checked(name):
    report = suregrad.diagnose(*SETUPS[name]())
    assert (report.findings, report.unchecked) == ([], [])


@pytest.mark.filterwarnings("ignore::suregrad.TrainingWarning")
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", [name for name in SETUPS if name != "two_optimizers"])
def test_a_monitor_lets_it_train(name, where):
    with torch.device(where):
        model, step, optimizer = SETUPS[name]()

        def closure():
            optimizer.zero_grad()
            if (loss := step()) is not None:
                loss.backward()
            return loss

        before = [x.detach().clone() for x in model.parameters()]
        with suregrad.Monitor(model, optimizer):
            for _ in range(14 if "scaler" in name else 6):
                if name == "lbfgs":
                    optimizer.step(closure)
                elif closure() is not None:
                    optimizer.step()
    assert not all(map(torch.equal, before, model.parameters()))
