"""Reading deferred logits gives their real values, or raises once those are lost."""

import contextlib
import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import suregrad
from fusing import (
    TOKENS,
    Plain,
    V,
    assert_same_gradients,
    check_fused,
    flat_loss,
    fused_copy,
)
from support import assert_close

Warns = suregrad.LogitsMaterializedWarning


def saved(z):
    torch.save({"z": z}, stream := io.BytesIO())
    assert b"suregrad" not in stream.getvalue()
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)["z"]


READERS = {
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "asarray": lambda z: torch.from_numpy(np.asarray(z.detach())),
    "data": lambda z: z.data,
    "tolist": lambda z: torch.tensor(z.tolist()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "save": saved,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "storage": lambda z: torch.empty(0).set_(z.untyped_storage()).view(3, 7, V),
    "copy into": lambda z: torch.zeros(3, 7, V).copy_(z),
    "tensor": lambda z: torch.tensor(z),
    "parameter": lambda z: nn.Parameter(z.detach()) + 0,
    "script": lambda z: torch.jit.CompilationUnit("def f(x):\n    return x + 0\n").f(z),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READERS)
def test_only_real_values_reach_the_user(name, mode):
    model = Plain()
    fused = fused_copy(model, strict=mode is not torch.enable_grad)
    with mode():
        assert torch.equal(READERS[name](fused(TOKENS)), model(TOKENS))
        assert f"{fused(TOKENS)[0, 0]}" == f"{model(TOKENS)[0, 0]}"


def assigned_as_data(z):
    other = torch.zeros(3, 7, V)
    other.data = z
    return other


def in_a_capsule(z):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(z))


def swapped(z):
    torch.utils.swap_tensors(other := torch.zeros(3, 7, V), z)
    return other


RAW_READERS = {
    "data": assigned_as_data,
    "capsule": in_a_capsule,
    "swap": swapped,
    "set_": lambda z: torch.empty(0).set_(z),
    "subclass": lambda z: z.as_subclass(torch.Tensor),
    "_make_subclass": lambda z: torch.Tensor._make_subclass(torch.Tensor, z),
    "constructor": lambda z: torch.Tensor(z),
    "as_strided": lambda z: z.as_strided(z.shape, z.stride()),
    "new": lambda z: torch.empty(0).new(z),
    "sparse": lambda z: z.to_sparse().to_dense(),
    "nested": lambda z: torch.nested.nested_tensor(list(z)).to_padded_tensor(0),
    "vmap": torch.vmap(lambda row: row + 0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", RAW_READERS)
def test_reaching_for_their_memory_gives_the_values_or_an_error(name, mode):
    model = Plain()
    expected = model(TOKENS)
    with mode(), contextlib.suppress(RuntimeError, TypeError, BufferError):
        found = RAW_READERS[name](fused_copy(model, strict=False)(TOKENS))
        for values in ((found + 0).tolist(), found.tolist()):
            assert_close(
                torch.tensor(values), expected, 2e-7
            )  # a part may be summed in another order


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dual", ["hidden", "weight", "scale"])
def test_a_forward_mode_tangent_is_kept(dual):
    def tangent(head):
        with forward_ad.dual_level():
            given = {"hidden": hidden, "weight": head.weight.detach(), "scale": torch.tensor(2.0)}
            given[dual] = forward_ad.make_dual(given[dual], given[dual].cos())
            logits = torch.func.functional_call(head, {"weight": given["weight"]}, given["hidden"])
            return forward_ad.unpack_dual(flat_loss(logits * given["scale"])).tangent

    head, hidden = nn.Linear(8, V), torch.randn(3, 7, 8)
    assert_close(tangent(suregrad.fuse(copy.deepcopy(head), head="")), tangent(head), 2e-5)


def test_reading_their_shape_builds_nothing():
    z, real = (m(TOKENS)[:, 1:].mT for m in (fused_copy(Plain()), Plain()))
    for read in (len, torch.Tensor.stride, torch.Tensor.is_contiguous, torch.numel):
        assert read(z) == read(real)
    assert (z.shape, z.dtype, z.device, z.requires_grad) == (
        real.shape,
        real.dtype,
        real.device,
        True,
    )


def test_their_gradient_is_there_if_asked_for_in_time():
    model = Plain()
    fused = fused_copy(model, strict=False)
    logits, real = fused(TOKENS), model(TOKENS)
    with pytest.warns(Warns):
        logits.retain_grad()
    assert torch.equal(*(torch.autograd.grad(flat_loss(z), z)[0] for z in (logits, real)))


def asked_of_autograd(z, loss):
    return torch.autograd.grad(loss, z)[0]


def retained(z, loss):
    z.retain_grad()
    loss.backward()
    return z.grad


def hooked(z, loss):
    seen = []
    z.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
    (loss + z.cumsum(1).mean()).backward()
    return sum(seen)


@pytest.mark.parametrize("ask", [asked_of_autograd, retained, hooked])
def test_their_gradient_is_there_after_the_loss_too(ask):
    def run(model):
        logits = model(TOKENS)
        scaled = (logits * 2)[:, 1:].clone().div_(3)
        loss = flat_loss(logits) + scaled.softmax(-1).topk(2).values.sum() + logits[0, 1].norm()
        return [ask(logits, loss), *(x.grad for x in model.parameters())]

    model = Plain()
    with pytest.warns(Warns):
        found = run(fused_copy(model, strict=False))
    assert_same_gradients(found, run(model.double()))


def test_a_gradient_penalty():
    def loss_of(model):
        loss = flat_loss(model(TOKENS).div_(2)) + model(TOKENS).softmax(-1).square().mean()
        (slope,) = torch.autograd.grad(loss, model.embed.weight, create_graph=True)
        return slope.square().sum()

    model = Plain()
    with pytest.warns(Warns, match="create_graph"):
        check_fused(model, loss_of, fused_copy(model, strict=False))


CHANGES = {
    "sgd": lambda m: torch.optim.SGD(m.parameters(), 0.1).step(),
    "fused adamw": lambda m: torch.optim.AdamW(m.parameters(), fused=True).step(),
    "data": lambda m: m.output.weight.requires_grad and m.output.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), torch.Tensor.tolist, flat_loss])
def test_reading_them_after_the_weight_changed(change, read):
    for frozen in (False, True):
        model = fused_copy(Plain())
        model.output.requires_grad_(not frozen)
        logits = model(TOKENS)
        flat_loss(logits).backward()
        with torch.no_grad():
            expected = read(model(TOKENS))
            CHANGES[change](model)
            if frozen:
                assert np.array_equal(read(logits), expected)
            else:
                with pytest.raises(RuntimeError, match="before the optimizer's step"):
                    read(logits)


def test_logits_that_were_put_to_another_use_stay_readable_after_the_step():
    """The last release built them there, so a program may read them later."""
    model = fused_copy(stock := Plain())
    logits = model(TOKENS)
    logits.softmax(-1).square().sum().backward()
    CHANGES["sgd"](model)
    assert_close(logits.detach().amax(-1), stock(TOKENS).amax(-1), 1e-6)


def test_a_numpy_buffer_that_is_refilled_before_they_are_read():
    head, buffer = nn.Linear(8, V), np.ones((5, 8), np.float32)
    expected = head(torch.from_numpy(buffer)).logsumexp(-1)
    logits = suregrad.fuse(head, head="")(torch.from_numpy(buffer))
    buffer.fill(0)
    assert_close(logits.logsumexp(-1), expected, 1e-6)


@pytest.mark.parametrize("written", ["buffer", "weight"])
def test_an_unseen_write_before_chunks_are_computed_again(written):
    head, buffer = suregrad.fuse(nn.Linear(8, V), head=""), np.ones((5, 8), np.float32)
    deferred = head(torch.from_numpy(buffer)).sigmoid().sum(-1)
    chunked = suregrad.LinearCrossEntropyLoss(nn.Sequential(head, nn.Tanh()), reduction="none")
    losses = chunked(torch.from_numpy(buffer), torch.arange(5))
    if written == "buffer":
        buffer.fill(0)
    else:
        head.weight.data = -head.weight.data
    for result in (losses, deferred) if written == "weight" else (losses,):
        with pytest.raises(RuntimeError, match="autograd does not see"):
            result.sum().backward()


def test_hidden_states_and_masks_that_change_afterwards():
    head, hidden, mask = nn.Linear(8, V), torch.randn(5, 8), torch.arange(5) > 2
    logits = suregrad.fuse(copy.deepcopy(head), head="")(hidden)
    chosen = logits[mask]
    mask.fill_(True)
    assert_close(chosen.logsumexp(-1), head(hidden)[3:].logsumexp(-1), 1e-6)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="hidden states were changed"):
        logits.argmax(-1)
