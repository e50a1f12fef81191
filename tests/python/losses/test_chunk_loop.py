"""The loop that computes a function of the tokens a chunk at a time."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusing import assert_same_gradients
from support import assert_close, in_float64, no_garbage_collection
from suregrad.losses import chunk_loop
from suregrad.losses.chunk_reads import DirectChunk

TOKENS, WIDTH, VOCAB = 11, 5, 13
SLICES = chunk_loop.even_slices(0, TOKENS, 3)
ALL_AT_ONCE = DirectChunk(slice(None))
ROWS = torch.tensor([0, 3, 3, 6, -1, 2, 2, 2, 5, 1, 0])  # of seven hidden states


def operands():
    shapes = (7, WIDTH), (VOCAB, WIDTH), (VOCAB,), (VOCAB,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def scores(tensors, summed, captures=False):
    """A function of a chunk. With `captures`, it reads the last tensor without the chunk."""
    hidden, weight, bias, scale = tensors

    def function(chunk):
        logits = chunk.linear(chunk.rows(hidden, ROWS[chunk.tokens]), weight, bias)
        logits = logits * (scale if captures else chunk.whole(scale))
        if summed:
            return (logits.logsumexp(-1).sum(),)
        return logits.logsumexp(-1), logits.argmax(-1), logits[:, :2].sin()

    return function


def in_chunks(tensors, summed, captures=False):
    inputs = tensors[:-1] if captures else tensors
    return chunk_loop.run(scores(tensors, summed, captures), SLICES, inputs, summed=summed)


def one_number(results):
    floats = [x for x in results if x.is_floating_point()]
    return sum((x.flatten() * torch.linspace(-3, 1, x.numel())).sum() for x in floats)


def exact(tensors, summed):
    wide = [in_float64(x) for x in tensors]
    return scores(wide, summed)(ALL_AT_ONCE), wide


every_way = pytest.mark.parametrize(
    ("summed", "captures"), [(False, False), (True, False), (False, True), (True, True)]
)


@every_way
@pytest.mark.parametrize("reentrant", [None, False, True], ids=lambda x: f"checkpoint-{x}")
def test_values_and_two_backward_passes(summed, captures, reentrant):
    tensors = operands()
    expected, wide = exact(tensors, summed)
    for found, wanted in zip(in_chunks(tensors, summed, captures), expected, strict=True):
        assert found.requires_grad == wanted.requires_grad
        assert_close(found, wanted, 1e-6)

    def loss_of(*tensors):
        return one_number(in_chunks(tensors, summed, captures))

    if reentrant is None:
        loss = loss_of(*tensors)
    else:
        loss = checkpoint(loss_of, *tensors, use_reentrant=reentrant)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    (3 * one_number(expected)).backward()
    assert_same_gradients([x.grad for x in tensors], [x.grad for x in wide])


@every_way
def test_a_gradient_of_a_gradient_when_one_input_comes_from_another(summed, captures):
    def penalty(tensors, compute):
        tied = [tensors[1][:7] * tensors[0], *tensors[1:]]
        first = torch.autograd.grad(one_number(compute(tied)), tensors, create_graph=True)
        return [*first, *torch.autograd.grad(sum(x.square().sum() for x in first), tensors)]

    tensors = [in_float64(x) for x in operands()]
    found = penalty(tensors, lambda x: in_chunks(x, summed, captures))
    assert_same_gradients(found, penalty(tensors, lambda x: scores(x, summed)(ALL_AT_ONCE)), 1e-10)


@pytest.mark.parametrize("summed", [False, True])
def test_a_backward_pass_that_stops_short_leaves_nothing_behind(summed):
    tensors = operands()

    def loss_of(tensors, compute):
        hidden, weight, bias, scale = tensors

        def function(chunk):
            logits = chunk.linear(chunk.rows(hidden, ROWS[chunk.tokens]) * scale[0], weight, bias)
            return (logits.square().sum() if summed else logits.square(),)

        return compute(function)[0].sum()

    loss = loss_of(tensors, lambda f: chunk_loop.run(f, SLICES, tensors[:3], summed=summed))
    wide = [in_float64(x) for x in tensors]
    expected = torch.autograd.grad(loss_of(wide, lambda f: f(ALL_AT_ONCE)), wide)
    assert_same_gradients(torch.autograd.grad(loss, tensors[3], retain_graph=True), expected[3:])
    assert_same_gradients(torch.autograd.grad(loss, tensors), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("summed", [False, True])
def test_with_gradients_off(mode, summed):
    tensors = operands()
    with mode():
        results = in_chunks(tensors, summed)
    for found, wanted in zip(results, exact(tensors, summed)[0], strict=True):
        assert not found.requires_grad
        assert_close(found, wanted, 1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_and_batched_gradients():
    tensors = [in_float64(x) for x in operands()]

    def derivatives(compute):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, torch.ones_like(x)) for x in tensors]
            tangent = forward_ad.unpack_dual(compute(duals)[0]).tangent
        basis = torch.eye(TOKENS, dtype=torch.float64)
        rows = torch.autograd.grad(compute(tensors)[0], tensors, basis, is_grads_batched=True)
        return [tangent, *rows]

    expected = derivatives(lambda x: scores(x, False)(ALL_AT_ONCE))
    assert_same_gradients(derivatives(lambda x: in_chunks(x, False)), expected, 1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_a_large_weight_in_tiles_and_the_loss_scale_comes_first(dtype):
    hidden, weight = torch.randn(6, 16), torch.randn(70_000, 16) / 4
    tensors = [x.requires_grad_() for x in (hidden, weight, torch.randn(len(weight)))]

    def function(chunk):
        logits = chunk.linear(chunk.rows(hidden, chunk.tokens), *tensors[1:])
        assert logits.dtype == dtype
        return (logits.float().logsumexp(-1).sum() / 2**14,)

    with torch.autocast("cpu", dtype):
        (loss,) = chunk_loop.run(function, chunk_loop.even_slices(0, 6, 2), tensors, summed=True)
    wide = [in_float64(x, dtype) for x in tensors]
    expected = torch.autograd.grad(F.linear(*wide).logsumexp(-1).sum() * 2**8, wide)
    # The logits are rounded too, as in torch. They are below 8.
    tolerance = 4 * torch.finfo(dtype).eps
    assert_same_gradients(torch.autograd.grad(loss * 2**22, tensors), expected, tolerance)


@every_way
def test_backward_sees_the_same_random_numbers_and_consumes_none(summed, captures):
    values, scale = torch.rand(TOKENS, 50).requires_grad_(), torch.ones((), requires_grad=True)

    def function(chunk):
        kept = F.dropout(chunk.rows(values, chunk.tokens)) * (scale if captures else 1)
        return (kept.sum() if summed else kept,)

    loss = chunk_loop.run(function, SLICES, [values], summed=summed)[0].sum()
    state = torch.get_rng_state()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss, values, retain_graph=True)
        assert_close((gradient * values).sum(), loss, 1e-6)
    assert torch.equal(torch.get_rng_state(), state)


@every_way
def test_a_write_before_backward_raises(summed, captures):
    tensors = operands()
    loss = one_number(in_chunks(tensors, summed, captures))
    tensors[1].detach().mul_(2)
    with pytest.raises(RuntimeError, match="changed in place before backward"):
        loss.backward()


def test_a_write_to_a_saved_tensor_inside_a_chunk_raises():
    values = torch.rand(TOKENS, requires_grad=True)

    def function(chunk):
        return (chunk.rows(values, chunk.tokens).exp().add_(1).sum(),)

    with pytest.raises(RuntimeError, match="changed in place before backward"):
        chunk_loop.run(function, SLICES, [values], summed=True)


@pytest.mark.parametrize("summed", [False, True])
def test_backward_frees_the_inputs_without_the_garbage_collector(summed):
    tensors = operands()
    tensors[0] = tensors[0] + 1
    hidden = StorageWeakRef(tensors[0].untyped_storage())
    with no_garbage_collection():
        loss = in_chunks(tensors, summed)[0].sum()
        del tensors
        loss.backward()
        assert hidden.expired()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_slices_fit_the_budget():
    cpu = torch.device("cpu")
    assert [x.stop - x.start for x in chunk_loop.chunks_within(45, 9, 10, cpu)] == [3, 3, 3]
    assert chunk_loop.chunks_within(45, 0, 10, cpu) == [slice(0, 0)]
    with pytest.raises(ValueError, match="least that would do is 10"):
        chunk_loop.chunks_within(9, 9, 10, cpu)
