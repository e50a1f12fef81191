"""Sizes and numbers of calls far beyond the usual. Each check runs in a process of its own."""

import functools
import gc
import os
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import features
import oracle
import suregrad
from support import LOSS_TOLERANCE, assert_close, in_float64, random_problem, run_python
from suregrad._core import memory
from suregrad.bench import measure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sizes are read from /proc")


def in_own_process(check, *arguments):
    run_python(__file__, check.__name__, *arguments)


def memory_bytes():
    """Of the address space, and of what is resident."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages]


def cap_memory(spare_bytes):
    import resource

    cap = memory_bytes()[0] + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))


def many_tokens(backend):
    # Tokens are drawn from a few distinct ones, whose float64 loss is quick to compute.
    rows, weight, labels = random_problem(128, 32, 16_384)
    drawn = torch.randint(len(rows), (20_480,))
    counts = drawn.bincount()
    exact = in_float64(rows), in_float64(weight)
    expected = oracle.linear_cross_entropy(*exact, labels, token_weight=counts)
    expected.backward()
    suregrad.linear_cross_entropy(rows, weight.detach(), labels, backend=backend).backward()
    input = rows.detach()[drawn].requires_grad_()

    cap_memory(512 << 20)
    with pytest.raises(RuntimeError, match="allocate"):
        F.linear(input, weight)
    loss = suregrad.linear_cross_entropy(input, weight, labels[drawn], backend=backend)
    loss.backward()
    assert_close(loss, expected, LOSS_TOLERANCE)
    assert_close(input.grad, (exact[0].grad / counts[:, None])[drawn], 2e-5)
    assert_close(weight.grad, exact[1].grad, 2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_ten_times_the_tokens_run_where_their_logits_would_not_fit(backend):
    in_own_process(many_tokens, backend)


# Each needs tens of MiB.
HUNGRY_CALLS = {
    features.divergence: ((128,), 4, 40_000),
    features.logprobs: ((128,), 4, 70_000),
    features.top: ((128,), 4, 70_000),
    features.layers: ((32, 64), 4, 1000),
    features.lstm: ((64, 50), 4, 16),
}


def every_cap():
    """Whichever allocation fails, the call raises an error that says so, or else is right."""
    warnings.filterwarnings("ignore", ".*ran out of memory")
    for make, sizes in HUNGRY_CALLS.items():
        feature, failures = make(*sizes), 0
        expected = feature.outcome()
        for spare in (1, 4, 8, 16, 24, 32, 48, 64, 128, 512):
            memory.release_spares()
            cap_memory(spare << 20)
            try:
                found = feature.outcome()
                break
            except (MemoryError, RuntimeError) as error:
                assert "allocate" in str(error), repr(error)  # noqa: PT017
                failures += 1
            finally:
                cap_memory(1 << 34)
        else:
            pytest.fail(f"{make.__name__} never had enough memory")
        assert failures, make.__name__
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, 2e-5, make.__name__)


@pytest.mark.sweep
def test_soft_targets_layers_and_stacked_lstms_under_a_memory_cap(monkeypatch):
    # The C allocator then gives large blocks back, so that the cap is what limits a call.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    in_own_process(every_cap)


def cost_of(feature):
    """The seconds of CPU time of a call, and its peak in bytes."""
    _, peak = measure.peak_bytes(feature.outcome, torch.device("cpu"))
    start = time.process_time()
    feature.outcome()
    return time.process_time() - start, peak


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "usual", "tenfold"),
    [
        *(
            (make, ((256,), 32, 8000), tenfold)
            for make in (features.divergence, features.logprobs, features.top)
            for tenfold in (((2560,), 32, 8000), ((256,), 32, 80_000))
        ),
        (features.layers, ((8, 128), 128, 512), ((80, 128), 128, 512)),
        (features.lstm, ((8, 100), 64, 64), ((8, 1000), 64, 64)),
        (features.lstm, ((8, 100), 64, 64), ((80, 100), 64, 64)),
    ],
)
def test_time_and_memory_grow_linearly(make, usual, tenfold):
    """Growth with the square would be a hundredfold. Caches and fresh pages can double the ten."""
    torch.set_num_threads(1)
    make((2, 9), 4, 5).outcome()  # the first-use checks
    (seconds, peak), (more_seconds, more_peak) = (cost_of(make(*x)) for x in (usual, tenfold))
    print(f"{more_seconds / seconds:.1f} times the time, {peak >> 20} and {more_peak >> 20} MiB")
    assert more_seconds < 30 * seconds
    assert more_peak < 12 * peak + (16 << 20)


@pytest.mark.sweep
def test_attentions_memory_grows_linearly_with_the_length():
    peak, more_peak = (cost_of(features.layers((1, x), 8, 8))[1] for x in (600, 6000))
    assert more_peak < 12 * peak + (16 << 20)


def expanded(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def calls_of_size(size, backend):
    """Each with the words of its error."""
    one, tall, wide = expanded(1, 1), expanded(size, 1), expanded(1, size)
    label, labels = expanded(1, dtype=torch.int64), expanded(size, dtype=torch.int64)
    for function in (suregrad.linear_cross_entropy, suregrad.token_stats):
        yield "number of tokens", lambda f=function: f(tall, one, labels, backend=backend)
        yield "hidden size", lambda f=function: f(wide, wide, label, backend=backend)
        yield "vocabulary's size", lambda f=function: f(one, tall, label, backend=backend)
    yield "number of tokens", lambda: suregrad.cross_entropy(tall, labels, backend=backend)
    yield "number of classes", lambda: suregrad.cross_entropy(wide, label, backend=backend)
    yield "number of tokens", lambda: suregrad.global_divisor([labels])
    lstm = suregrad.LSTM(1, 1, zoneout=0.1, backend=backend)
    yield "time steps", lambda: lstm(expanded(size, 1, 1))
    yield "time steps", lambda: lstm(expanded(size, 0, 1))
    yield "batch size", lambda: lstm(expanded(2, size // 2, 1))
    yield "input_size", lambda: suregrad.LSTM(size, 1, backend=backend)
    yield "hidden_size", lambda: suregrad.LSTM(1, size, backend=backend)


def absurd_sizes():
    cap_memory(512 << 20)
    for size in (2**31, 2**40, 2**62):
        for backend in ("native", "reference", "portable"):
            for words, call in calls_of_size(size, backend):
                with pytest.raises(ValueError, match=f"{words} is {size}, but the limit is"):
                    call()


def test_sizes_beyond_the_limits_are_refused():
    in_own_process(absurd_sizes)


def compiled_absurd_sizes():
    size, compiled = 2**31, functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    one, tall, wide = expanded(1, 1), expanded(size, 1), expanded(1, size)
    label, labels = expanded(1, dtype=torch.int64), expanded(size, dtype=torch.int64)
    calls = [
        ("number of tokens", suregrad.linear_cross_entropy, (tall, one, labels)),
        ("hidden size", suregrad.linear_cross_entropy, (wide, wide, label)),
        ("vocabulary's size", suregrad.token_stats, (one, tall, label)),
        ("number of classes", suregrad.cross_entropy, (wide, label)),
        ("hidden size", suregrad.linear_divergence, (one, one, wide, wide)),
    ]
    calls = [(words, functools.partial(f, backend="portable"), given) for words, f, given in calls]
    calls.append(("time steps", suregrad.LSTM(1, 1, backend="portable"), (expanded(size, 1, 1),)))
    compiled(lambda x: x + 1)(one)  # imports the compiler
    cap_memory(1 << 30)
    for words, function, given in calls:
        torch.compiler.reset()
        with pytest.raises(ValueError, match=f"{words} is {size}, but the limit is"):
            compiled(lambda *x, function=function: function(*x))(*given)


@pytest.mark.sweep
def test_compiled_code_refuses_them_too():
    in_own_process(compiled_absurd_sizes)


def fused_step():
    """It ends in `linear_cross_entropy`, on the least work that threads share."""
    model = nn.Sequential(nn.Linear(32, 1024))
    suregrad.fuse(model, head=model[0], strict=True)
    input, _, target = random_problem(32, 32, 1024)
    return lambda: F.cross_entropy(model(input), target).backward()


def lstm_step():
    lstm, input = suregrad.LSTM(4, 100, zoneout=0.1), torch.randn(2, 2, 4)
    return lambda: lstm(input)[0].sum().backward()


def resources_after(step, calls):
    for _ in range(calls):
        step()
    gc.collect()
    threads, descriptors = (len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd"))
    return memory_bytes()[1], sys.getallocatedblocks(), threads, descriptors


def many_calls():
    for make in (fused_step, lstm_step):
        step = make()
        before, after = resources_after(step, 300), resources_after(step, 10_000)
        resident, objects, threads, descriptors = (
            b - a for a, b in zip(before, after, strict=True)
        )
        # The interpreter's and the allocator's caches fill up, by about a quarter of these bounds.
        assert resident < 4 << 20, (make.__name__, resident)
        assert objects < 2500, (make.__name__, objects)
        assert threads == descriptors == 0, (make.__name__, threads, descriptors)


@pytest.mark.sweep
def test_ten_thousand_calls_leave_nothing_behind():
    in_own_process(many_calls)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    globals()[sys.argv[1]](*sys.argv[2:])
