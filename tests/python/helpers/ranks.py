"""Runs a function on real gloo processes, on loopback and with time-outs."""

import collections
import contextlib
import datetime
import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import suregrad
from suregrad._core.version import TORCH_IS_RECENT

needs_sharding = pytest.mark.skipif(not TORCH_IS_RECENT, reason="sharding needs torch 2.10")

# Ranks are forked from a process that has imported these and done nothing else.
multiprocessing.set_forkserver_preload(
    ["suregrad", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def _rank(rank, size, folder, seconds, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.dump_traceback_later(seconds)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error", suregrad.LogitsMaterializedWarning)
    status = 0
    try:
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
        function(*arguments)
        dist.barrier()
    except BaseException:
        Path(folder, f"{time.time_ns()}-rank-{rank}.txt").write_text(traceback.format_exc())
        status = 1
    os._exit(status)


def on_ranks(size, function, *arguments, seconds=120, start="forkserver"):
    """Fails with the first rank's traceback, or if any hangs."""
    with tempfile.TemporaryDirectory() as folder:
        work = folder, seconds, function, arguments
        ranks = [
            multiprocessing.get_context(start).Process(target=_rank, args=(n, size, *work))
            for n in range(size)
        ]
        for each in ranks:
            each.start()
        deadline = time.monotonic() + seconds + 10
        while time.monotonic() < deadline and (statuses := [each.exitcode for each in ranks]):
            if None not in statuses or any(statuses):
                break
            time.sleep(0.02)
        for each in ranks:
            each.kill()
            each.join()
        for path in sorted(Path(folder).glob("*.txt")):
            pytest.fail(f"{path.stem}\n{path.read_text()}", pytrace=False)
        assert statuses == [0] * size


@contextlib.contextmanager
def named(*case):
    """Many cases share one start of the ranks."""
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"in the case {case}") from error


class Collectives(TorchDispatchMode):
    """The tensor that this rank gives to each collective: `sent[kind]` lists (elements, bytes)."""

    def __init__(self):
        super().__init__()
        self.sent = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented
        name = op.__name__.replace("_", "")
        for kind in ("allgather", "reducescatter", "allreduce", "broadcast", "alltoall"):
            if "c10d" in op.namespace and kind in name:
                given = args[op.namespace == "c10d" and kind in ("allgather", "reducescatter")]
                tensor = given[0] if isinstance(given, list) else given
                self.sent[kind].append((tensor.numel(), tensor.nbytes))
        return op(*args, **(kwargs or {}))
