"""DDP, FSDP1, FSDP2 and DeepSpeed around a model, on gloo, behind one interface."""

import contextlib
import gc
import importlib.util
import logging
import os

import pytest
import torch
from torch import distributed as dist
from torch.distributed import fsdp

from sharded import shard, whole

RATE = 0.5


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def as_launched():
    """What torchrun would have told this rank. Its process group exists already."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")


def import_deepspeed():
    as_launched()
    import deepspeed

    # Otherwise it compiles an all-reduce of its own, which takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    gc.freeze()  # it collects garbage many times as it starts
    return deepspeed


def zero_config(stage, frees=True, **others):
    """With `frees`, ZeRO-3 frees each weight after every use, however small it is."""
    zero = {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    zero["stage3_param_persistence_threshold"] = 0
    if frees:
        zero.update(stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0)
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
        **others,
    }


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def weights_of(model):
    """A copy of every whole parameter, in the unwrapped model's order. It is a collective call."""
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model, writeback=False):
            named = {name: whole(x) for name, x in model.named_parameters()}
        return {name.replace("_fsdp_wrapped_module.", ""): x for name, x in named.items()}
    return {name: _whole(x) for name, x in model.named_parameters()}


def _whole(parameter):
    if not hasattr(parameter, "ds_id") and not hasattr(parameter, "_hp_mapping"):
        return whole(parameter)
    deepspeed = import_deepspeed()
    if parameter.requires_grad:
        return whole(deepspeed.utils.safe_get_full_fp32_param(parameter))
    with deepspeed.zero.GatheredParameters(parameter):
        return whole(parameter)


class Engine:
    """`call` is the model as the engine has wrapped it. A step is plain SGD."""

    def __init__(self, call, model):
        self.call, self.model = call, model
        self.optimizer = torch.optim.SGD(trained(call), RATE)

    def accumulating(self):
        return getattr(self.call, "no_sync", contextlib.nullcontext)()

    def backward(self, loss):
        loss.backward()

    def step(self, last):
        if last:
            self.optimizer.step()
            self.optimizer.zero_grad()


def ddp(model, **options):
    return Engine(torch.nn.parallel.DistributedDataParallel(model, **options), model)


def fsdp1(model, units=(), **options):
    modules = {model.get_submodule(name) for name in units}
    wrapper = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in modules,
        device_id=torch.device("cpu"),
        **options,
    )
    return Engine(wrapper, wrapper)


def fsdp2(model, units=(), **options):
    return Engine(shard(model, units, **options), model)


class Zero(Engine):
    """With `direct`, the loss's own backward is called, and DeepSpeed's hooks scale it."""

    def __init__(self, model, stage, micro_batches=1, direct=False, **options):
        config = zero_config(stage, gradient_accumulation_steps=micro_batches, **options)
        # Two groups, as for weight decay. DeepSpeed steps the optimizer once for each.
        groups = [[x for x in trained(model) if x.ndim == ndim] for ndim in (2, 1)]
        optimizer = torch.optim.SGD([{"params": each} for each in groups if each], RATE)
        self.call, *_ = import_deepspeed().initialize(
            model=model, optimizer=optimizer, config=config
        )
        self.model, self.direct, self.micro_batches = model, direct, micro_batches

    def accumulating(self):
        return contextlib.nullcontext()

    def backward(self, loss):
        loss = loss * self.micro_batches  # DeepSpeed divides by it
        loss.backward() if self.direct else self.call.backward(loss)

    def step(self, last):
        self.call.step()
