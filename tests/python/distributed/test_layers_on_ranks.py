"""`fuse(model, layers=True)` under each engine, against one unfused process in float64."""

import copy
import functools

import pytest
import torch

import suregrad
from engine_setups import RATE, Zero, ddp, fsdp1, fsdp2, needs, trained, weights_of
from fusing import assert_same_gradients, layer_calls
from ranks import named, needs_sharding, on_ranks
from setups import causal_lm
from sharded import own_rows

BLOCKS = ["model.layers.0", "model.layers.1"]


def check(wrap, fuse_first=True, kernel="activate"):
    torch.manual_seed(0)
    model = causal_lm(use_cache=False)
    exact = copy.deepcopy(model).double()
    optimizer, start = torch.optim.SGD(trained(exact), RATE), weights_of(model)
    engine = wrap(suregrad.fuse(model, layers=True) if fuse_first else model)
    if not fuse_first:
        suregrad.fuse(model, layers=True)
    for step in range(2):
        tokens = torch.arange(4 * 9).view(4, 9) * (3 + step) % 23
        (own,) = own_rows(tokens)
        with layer_calls() as calls:
            engine.backward(engine.call(own, labels=own).loss)
        assert {kernel, "norm_gradients", "attention_gradients"} <= calls.keys()
        engine.step(True)
        exact(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    moved, right = weights_of(engine.model), weights_of(exact)
    assert_same_gradients(
        *([x[name].double() - start[name] for name in start] for x in (moved, right))
    )


def under_ddp_and_fsdp2():
    parts = ["model.layers.0.mlp.up_proj", "model.layers.1.mlp", "model.layers.1.self_attn"]
    for wrap in (ddp, *(functools.partial(fsdp2, units=x) for x in (BLOCKS, parts))):
        for fuse_first in (True, False):
            with named(wrap, fuse_first):
                check(wrap, fuse_first)


@needs_sharding
@pytest.mark.sweep
def test_ddp_and_fsdp2():
    on_ranks(2, under_ddp_and_fsdp2)


def under_fsdp1_and_zero():
    for original in (False, True):
        check(functools.partial(fsdp1, units=BLOCKS, use_orig_params=original))
    check(functools.partial(Zero, stage=2))
    check(functools.partial(Zero, stage=3), kernel="multiply")  # it hooks every module


@pytest.mark.sweep
@needs("deepspeed")
def test_fsdp1_and_zero():
    on_ranks(2, under_fsdp1_and_zero)
