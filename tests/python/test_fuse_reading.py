"""Reading deferred logits gives their real values, or raises once those are lost."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import suregrad
from fusing import (
    TOKENS,
    Plain,
    V,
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
    logits = fused(TOKENS)
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(flat_loss(logits), logits)
    if torch.__version__ >= "2.13":  # torch 2.4 does not show backward's inputs to a subclass
        with pytest.raises(RuntimeError, match="retain_grad"):
            flat_loss(logits).backward(inputs=[logits])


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


def test_hidden_states_and_masks_that_change_afterwards():
    head, hidden, mask = nn.Linear(8, V), torch.randn(5, 8), torch.arange(5) > 2
    logits = suregrad.fuse(copy.deepcopy(head), head="")(hidden)
    chosen = logits[mask]
    mask.fill_(True)
    assert_close(chosen.logsumexp(-1), head(hidden)[3:].logsumexp(-1), 1e-6)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="hidden states were changed"):
        logits.argmax(-1)
