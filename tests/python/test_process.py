"""Living in a user's process: imports, signals, threads, forks and memory."""

import _thread
import concurrent.futures
import inspect
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback

import pytest
import torch

import features
import suregrad
from support import (
    Runner,
    assert_close,
    check_loss,
    no_garbage_collection,
    random_problem,
    run_python,
)
from suregrad._core import memory, torch_private
from suregrad.backends import audit, first_use
from suregrad.bench import contenders, measure
from suregrad.bench.workloads import Workload, make_batch


def extra_bytes(gradients_of):
    """The peak beyond the gradients, after a warm-up.

    It is the lower of two runs, because the system can add to one, as by merging huge pages.
    """
    gradients_of()
    runs = (measure.peak_bytes(gradients_of, torch.device("cpu")) for _ in range(2))
    return min(peak - sum(x.nbytes for x in gradients) for gradients, peak in runs)


def test_importing_and_calling_load_nothing_heavy():
    run_python(
        "-c",
        "import sys, torch, suregrad\n"
        "suregrad.linear_cross_entropy(torch.ones(2, 3), torch.ones(4, 3), torch.arange(2))\n"
        "assert not {'transformers', 'peft', 'torchtitan', 'rich'} & set(sys.modules)",
    )


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send Ctrl-C to one process")
@pytest.mark.parametrize("backend", ["native", "reference", "portable"])
# Python discards a Ctrl-C that meets a finalizer, and other tests' garbage has plenty of those.
@no_garbage_collection()
def test_ctrl_c_ends_a_long_call(backend):
    # Hours of work, from one row of weights.
    input, weight = torch.randn(20_000, 512), torch.randn(1, 512).expand(2**24, 512)
    target = torch.zeros(20_000, dtype=torch.int64)
    small = random_problem(10, 4, 10)
    expected = suregrad.linear_cross_entropy(*small, backend=backend)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in (0.2, 0.33, 0.41):
            # If the first is lost, the second makes this a failure and not a wait of hours.
            first, second = (
                threading.Timer(x, os.kill, (os.getpid(), signal.SIGINT)) for x in (delay, 10)
            )
            first.start()
            second.start()
            start = time.monotonic()
            try:
                with pytest.raises(KeyboardInterrupt):
                    suregrad.linear_cross_entropy(input, weight, target, backend=backend)
            finally:
                second.cancel()
            assert time.monotonic() - start < delay + 1
    finally:
        signal.signal(signal.SIGINT, previous)
    assert torch.equal(suregrad.linear_cross_entropy(*small, backend=backend), expected)


@pytest.mark.parametrize("buffers", [1, 3])  # of which the pool holds one
def test_ctrl_c_is_not_lost_while_large_buffers_are_dropped(buffers):
    cpu = torch.device("cpu")
    held = [memory.scratch(memory.LARGE_BYTES, torch.uint8, cpu) for _ in range(buffers)]
    # No bytecode runs between the two, as when autograd drops a gradient that it has just added.
    signal_then_drop = zip(
        map(_thread.interrupt_main, [signal.SIGINT]), map(list.clear, [held]), strict=True
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(signal_then_drop)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not held


def timed(call):
    """Its result, and its seconds of user time, which a busy machine does not lengthen."""
    with no_garbage_collection():
        start = os.times().user
        return call(), os.times().user - start


def seconds_until_interrupted(call, delay=0.02):
    """Raises what Ctrl-C does, `delay` seconds of CPU time into the call."""

    def interrupted():
        signal.setitimer(signal.ITIMER_VIRTUAL, delay)
        with pytest.raises(KeyboardInterrupt):
            call()

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        return timed(interrupted)[1]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def long_loss(backend):
    input, weight, target = random_problem(8192 if backend == "native" else 32, 256, 16_384)

    def run(tokens=None):
        options = {"reduction": "none", "memory_budget": 8 << 20, "backend": backend}
        return suregrad.linear_cross_entropy(input[:tokens], weight, target[:tokens], **options)

    return run, weight


def long_lstm(backend):
    lstm = suregrad.LSTM(512, 512, backend=backend)
    input = torch.randn(512, 32 if backend == "native" else 2, 512)
    return lambda steps=None: lstm(input[:steps])[0], lstm.kernel


@pytest.mark.skipif(sys.platform == "win32", reason="there is no timer of CPU time")
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("make", [long_loss, long_lstm])
def test_ctrl_c_ends_forward_and_backward_and_leaves_no_gradient(make, backend):
    torch.set_num_threads(1)
    run, parameter = make(backend)
    expected = torch.autograd.grad(run(2).sum(), parameter)[0]
    result, whole_forward = timed(run)
    assert seconds_until_interrupted(run) < 0.7 * whole_forward
    # A whole backward has at least twice the work of forward.
    assert seconds_until_interrupted(result.sum().backward) < whole_forward
    assert parameter.grad is None
    assert torch.equal(torch.autograd.grad(run(2).sum(), parameter)[0], expected)


# About half a second of work in forward. For the layers it is nearly all in two heads' attention.
LONG_CALLS = {
    features.divergence: ((1024,), 256, 20_000),
    features.logprobs: ((2048,), 256, 20_000),
    features.top: ((2048,), 256, 20_000),
    features.layers: ((1, 16_000), 8, 8),
    features.lstm: ((16, 200), 256, 256),
}


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform == "win32", reason="there is no timer of CPU time")
@pytest.mark.parametrize("make", features.FEATURES)
def test_ctrl_c_is_prompt_in_soft_targets_layers_and_stacked_lstms(make):
    torch.set_num_threads(1)
    small, feature = make((2, 9), 4, 5), make(*LONG_CALLS[make])
    expected = small.outcome()
    tensors = [x.requires_grad_(n < feature.trained) for n, x in enumerate(feature.tensors)]
    result, whole = timed(lambda: feature.ours(*tensors))
    for call in (lambda: feature.ours(*tensors), result.sum().backward):
        assert seconds_until_interrupted(call, whole / 5) < whole / 5 + max(whole / 2, 0.2)
        assert all(map(torch.equal, small.outcome(), expected))


def interrupted_at(moment, call):
    """Raises KeyboardInterrupt as the `moment`th function of suregrad starts, as a signal can.

    Returns whether there were so many. Python lets no code guard the exit from a `with` block.
    """
    count, previous = itertools.count(), sys.getprofile()

    def on_event(frame, event, _):
        code = frame.f_code
        is_ours = frame.f_globals.get("__name__", "").startswith("suregrad")
        is_exit = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__exit__", "_hold")
        if event == "call" and is_ours and not is_exit and next(count) == moment:
            raise KeyboardInterrupt

    sys.setprofile(on_event)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(previous)
    assert next(count) <= moment, "the interruption was swallowed"
    return False


@pytest.mark.sweep
@pytest.mark.parametrize("first_call", [False, True])
@pytest.mark.parametrize("make", features.FEATURES)
def test_the_call_after_ctrl_c_at_any_moment_is_right(make, first_call):
    def new():
        torch.manual_seed(0)
        return make((2, 9), 4, 5)

    feature = new()
    expected, moment = feature.outcome(), 0
    while True:
        if first_call:
            first_use.forget()
            feature = new()
        if not interrupted_at(moment, feature.outcome):
            break
        assert torch.is_grad_enabled()
        assert all(map(torch.equal, feature.outcome(), expected)), moment
        moment += 1 + (moment if first_call else moment // 10)
    assert moment > 50


def test_ctrl_c_at_the_end_of_a_with_block_in_an_audit_leaves_torch_as_it_was():
    problem = random_problem(10, 4, 10)
    suregrad.linear_cross_entropy(*problem, backend="portable")
    for moment in range(12):
        count, previous = itertools.count(), sys.getprofile()

        def on_event(frame, event, _, count=count, moment=moment):
            if event == "call" and frame.f_code.co_name == "__exit__":
                callers = (x.f_code.co_name for x, _ in traceback.walk_stack(frame))
                if "__torch_dispatch__" in callers and next(count) == moment:
                    raise KeyboardInterrupt

        audit.forget()
        sys.setprofile(on_event)
        try:
            with pytest.raises(KeyboardInterrupt) as caught:
                suregrad.linear_cross_entropy(*problem, backend="portable")
        finally:
            sys.setprofile(previous)
        traceback.clear_frames(caught.tb)  # which closes what was left open
        assert torch.is_grad_enabled()
        assert not torch_private.running_modes()


def test_calls_from_several_threads(fast_runner):
    problems = [random_problem(100 + 10 * index, 16, 2000) for index in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda problem: check_loss(fast_runner, *problem), problems))) == 8


def loss_of(problem):
    return suregrad.linear_cross_entropy(*problem).item()


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
def test_a_forked_data_loader_worker():
    problem = [x.detach() for x in random_problem(200, 32, 2000)]
    expected = loss_of(problem)
    options = {
        "batch_size": None,
        "num_workers": 1,
        "timeout": 60,
        "multiprocessing_context": "fork",
    }
    assert list(torch.utils.data.DataLoader([problem], collate_fn=loss_of, **options)) == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
def test_a_fork_after_threaded_calls_disturbs_neither_process():
    torch.set_num_threads(2)
    input, weight, target = random_problem(300, 4, 30_000)  # its logits are kept in the pool
    lstm, sequence = suregrad.LSTM(8, 200), torch.randn(3, 4, 8)
    waiting, output = [suregrad.linear_cross_entropy(input, weight, target)], lstm(sequence)[0]
    gradient = torch.autograd.grad(waiting[0], input, retain_graph=True)[0]

    def child():
        torch.set_num_threads(1)  # as torch itself needs after a fork
        value = waiting.pop().item()  # which frees those logits for the next call
        assert suregrad.linear_cross_entropy(input, weight, target).item() == value
        assert suregrad.linear_cross_entropy(-input, weight, target).item() != value
        assert torch.equal(lstm(sequence)[0], output)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert torch.equal(torch.autograd.grad(waiting[0], input)[0], gradient)
    assert torch.equal(lstm(sequence)[0], output)


def test_a_large_buffer_is_reused_only_once_it_is_free():
    def new():
        return memory.scratch(memory.LARGE_BYTES, torch.uint8, torch.device("cpu"))

    first = new()
    view, address = first[5:], first.data_ptr()
    del first
    second = new()
    assert second.data_ptr() != address
    del second, view
    assert (new().data_ptr() == address) or sys.platform == "win32"


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_gradient_outlives_later_calls(transposed):
    input, weight, target = random_problem(8, 128, memory.LARGE_BYTES // (4 * 128))
    weight = (weight.detach().t().contiguous().t() if transposed else weight).requires_grad_()
    gradient = check_loss(Runner("native"), input, weight, target)[1]["linear_weight"]
    assert gradient.stride() == weight.stride()
    copy = gradient.clone()
    for _ in range(2):
        check_loss(Runner("native"), input, weight, target.flip(0))
    assert torch.equal(gradient, copy)
    assert torch.equal(pickle.loads(pickle.dumps(gradient.share_memory_())), copy)


def test_a_tied_embedding_adds_its_gradient_to_the_heads_in_place():
    _, weight, target = random_problem(8, 128, memory.LARGE_BYTES // (4 * 128))
    loss = suregrad.linear_cross_entropy(weight[target.flip(0)], weight, target)
    addresses = []
    loss.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
    loss.backward()
    assert addresses == [weight.grad.data_ptr()]
    exact = weight.detach().double().requires_grad_()
    torch.nn.functional.cross_entropy(exact[target.flip(0)] @ exact.t(), target).backward()
    assert_close(weight.grad, exact.grad, 2e-5, "weight")


def test_losses_that_wait_for_backward_keep_their_own_logits(fast_runner):
    problems = [random_problem(300, 4, 30_000) for _ in range(2)]
    expected = [check_loss(fast_runner, *problem)[1]["input"] for problem in problems]
    losses = [fast_runner.loss(*problem) for problem in problems]
    for loss, problem, gradient in zip(losses, problems, expected, strict=True):
        assert torch.equal(torch.autograd.grad(loss, problem[0])[0], gradient)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak resident size is read from /proc")
@pytest.mark.parametrize("backend", ["native", pytest.param("portable", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "workload",
    [
        Workload("trained", 512, 96, 200_000),
        pytest.param(
            Workload("trained-bf16", 512, 96, 200_000, "bfloat16", softcap=30.0),
            marks=pytest.mark.sweep,
        ),
        Workload("frozen-fp16", 512, 96, 200_000, "float16", frozen=True, reduction="none"),
    ],
    ids=lambda workload: workload.name,
)
def test_neither_the_logits_nor_a_copy_of_the_head_are_ever_held(backend, workload):
    cpu, budget = torch.device("cpu"), 16 << 20
    run = contenders.ours(
        workload, make_batch(workload, cpu), backend=backend, memory_budget=budget
    )
    extra = extra_bytes(lambda: run().gradients)
    assert extra <= budget + 16 * workload.tokens * workload.hidden + (16 << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", ["linear_divergence", "top_logprobs"])
@pytest.mark.sweep
def test_soft_targets_keep_to_the_memory_bound(backend, dtype, function):
    tokens, hidden, budget = 64, 64, 16 << 20
    input, weight, _ = random_problem(tokens, hidden, 200_000, dtype)
    last = (input.flip(0), weight) if function == "linear_divergence" else (8,)

    def step():
        result = getattr(suregrad, function)(
            input, weight, *last, memory_budget=budget, backend=backend
        )
        return torch.autograd.grad((result[0] if len(last) == 1 else result).sum(), (input, weight))

    assert extra_bytes(step) <= budget + 32 * tokens * hidden + (16 << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("read", "trained", "scale"),
    [
        (lambda z, y: torch.distributions.Categorical(logits=z).log_prob(y), False, 1),
        (lambda z, y: (z - z.logsumexp(-1, True)).std(-1), False, 5),
        (lambda z, y: z.softmax(-1).cumsum(-1).mean(-1), True, 1),
        (lambda z, y: z.topk(4).values, True, 1),
    ],
)
def test_reading_deferred_logits_keeps_to_the_memory_bound(read, trained, scale):
    tokens, hidden, budget = 48 * scale, 32, scale * 16 << 20
    input, _, target = random_problem(tokens, hidden, 200_000)
    head = torch.nn.Linear(hidden, 200_000).requires_grad_(trained)
    suregrad.fuse(head, head="", memory_budget=budget)

    def step():
        wanted = (input, *head.parameters()) if trained else input
        return torch.autograd.grad(read(head(input), target).sum(), wanted)

    assert extra_bytes(step) <= budget + 16 * tokens * hidden + (16 << 20)
