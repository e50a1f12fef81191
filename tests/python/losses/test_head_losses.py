"""`LinearCrossEntropyLoss` and `ChunkedLoss` in one process."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import oracle
import suregrad
from fusing import assert_same_gradients
from sharded import VOCAB, WIDTH, Adapted, Borrower
from support import assert_close, in_float64

SUM = nn.CrossEntropyLoss(reduction="sum")


def hooked():
    head = nn.Linear(WIDTH, VOCAB)
    head.register_forward_pre_hook(lambda module, args: args[0] + 1)
    head.register_forward_hook(lambda module, args, output: output * 2)
    return head


HEADS = {
    "linear": lambda: nn.Linear(WIDTH, VOCAB),
    "lora": Adapted,
    "hooked": hooked,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, VOCAB)),
    "fused lora": lambda: suregrad.fuse(Adapted(), head="", strict=True),
}


def compare(head, hidden, ours, exact, tolerance=2e-5):
    """`exact` takes the head's output in float64."""
    exact_head, wide = suregrad.unfuse(copy.deepcopy(head)).double(), in_float64(hidden)
    loss, expected = ours(hidden), exact(exact_head(wide))
    assert all(x.grad is None for x in head.parameters())
    assert_close(loss, expected, tolerance)
    upstream = torch.randn(loss.shape)
    for scale in (1.0, -2.0):
        (loss * upstream * scale).sum().backward(retain_graph=True)
    (expected * -upstream).sum().backward()
    found, wanted = (
        [x.grad for x in (h, *m.parameters())] for h, m in ((hidden, head), (wide, exact_head))
    )
    assert_same_gradients(found, wanted, tolerance)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option_holds_for_every_head(name, reduction):
    head, hidden = HEADS[name](), torch.randn(3, 9, WIDTH, requires_grad=True)
    target, shares = (
        torch.randint(VOCAB, (3, 9)).masked_fill(torch.arange(9) < 3, -1),
        torch.rand(3, 9),
    )
    options = {"weight": torch.rand(VOCAB), "reduction": reduction, "ignore_index": -1, "shift": 1}
    options.update(label_smoothing=0.1, logit_scale=0.5, softcap=2.0, z_loss=0.01)
    loss = suregrad.LinearCrossEntropyLoss(head, memory_budget=80_000, **options)
    assert not list(loss.parameters())
    identity = torch.eye(VOCAB, dtype=torch.float64)
    compare(
        head,
        hidden,
        lambda x: loss(x, target, token_weight=shares),
        lambda z: oracle.linear_cross_entropy(z, identity, target, token_weight=shares, **options),
    )


def test_ignored_rows_are_never_read_and_no_label_gives_zeros():
    head, hidden = Adapted(), torch.full((4, WIDTH), torch.nan, requires_grad=True)
    with pytest.warns(suregrad.NoLabelsWarning):
        loss = suregrad.LinearCrossEntropyLoss(head)(hidden, torch.full((4,), -100))
    loss.backward()
    assert loss == 0
    assert not any(x.grad.any() for x in (hidden, head.a.weight, head.b.weight))


def test_a_plain_head_compiles_whole():
    head, hidden, target = (
        nn.Linear(WIDTH, VOCAB),
        torch.randn(9, WIDTH, requires_grad=True),
        torch.arange(9),
    )
    loss = torch.compile(suregrad.LinearCrossEntropyLoss(head), fullgraph=True, backend="aot_eager")
    compare(head, hidden, lambda x: loss(x, target), lambda z: F.cross_entropy(z, target))


@pytest.mark.parametrize("change", ["forward", "backward pre-hook"])
def test_compiling_skips_nothing_that_was_added_to_a_plain_head(change):
    head, hidden, target = nn.Linear(WIDTH, VOCAB), torch.randn(9, WIDTH), torch.arange(9)
    if change == "forward":
        head.forward = lambda x: 2 * F.linear(x, head.weight, head.bias)
    else:
        head.register_full_backward_pre_hook(lambda module, upstream: (2 * upstream[0],))
    torch.compiler.reset()
    loss = torch.compile(suregrad.LinearCrossEntropyLoss(head), backend="aot_eager")
    losses = loss(hidden.requires_grad_(), target), F.cross_entropy(head(hidden), target)
    assert_same_gradients(*(torch.autograd.grad(x, [hidden, *head.parameters()]) for x in losses))


def test_a_patch_of_torchs_linear_is_followed(monkeypatch):
    head, linear = nn.Linear(WIDTH, VOCAB), F.linear
    hidden, labels = torch.randn(6, WIDTH), torch.arange(6)
    expected = F.cross_entropy(head(hidden) / 2, labels)
    monkeypatch.setattr(F, "linear", lambda *operands: linear(*operands) / 2)
    assert_close(suregrad.LinearCrossEntropyLoss(head)(hidden, labels), expected, 2e-6)


def test_a_head_still_learns_from_a_later_call_under_the_same_autocast():
    head, hidden = Adapted(), torch.randn(4, WIDTH, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        suregrad.LinearCrossEntropyLoss(head)(hidden, torch.arange(4))
        head(hidden).sum().backward()
    assert head.b.weight.grad is not None


@pytest.mark.parametrize("thawed", ["weight", "hidden"])
def test_what_is_thawed_before_backward_changes_no_gradient(thawed):
    """With square shapes, a checkpoint cannot tell that other tensors were saved."""
    head, hidden, target = nn.Linear(8, 8, bias=False), torch.randn(8, 8), torch.randn(8, 8)
    late, trained = (head.weight, hidden) if thawed == "weight" else (hidden, head.weight)
    late.requires_grad_(False)
    trained.requires_grad_(True)
    squares = nn.MSELoss(reduction="sum")
    (expected,) = torch.autograd.grad(squares(head(hidden), target), trained)
    loss = suregrad.ChunkedLoss(head, squares, num_chunks=1)(hidden, target)
    late.requires_grad_(True)
    loss.backward()
    assert_close(trained.grad, expected, 1e-6)
    assert late.grad is None


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("shape", [(1,), (3, 7), (2, 2, 16)])
def test_any_head_and_any_token_count(name, shape):
    head, hidden = HEADS[name](), torch.randn(*shape, WIDTH, requires_grad=True)
    target = torch.randint(VOCAB, shape)
    loss = suregrad.ChunkedLoss(head, SUM)
    compare(
        head,
        hidden,
        lambda x: loss(x, target, divisor=7),
        lambda z: SUM(z.view(-1, VOCAB), target.view(-1)) / 7,
    )


def test_a_regression_whose_target_and_loss_learn_too():
    head, hidden = nn.Linear(WIDTH, 3), torch.randn(2, 5, WIDTH, requires_grad=True)
    target, scale = torch.randn(2, 5, 3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    wide = [in_float64(x) for x in (target, scale)]
    loss = suregrad.ChunkedLoss(head, lambda y, t: F.mse_loss(y * scale, t, reduction="sum"))
    compare(
        head, hidden, lambda x: loss(x, target), lambda y: (y * wide[1] - wide[0]).square().sum()
    )
    assert_same_gradients([target.grad, scale.grad], [x.grad for x in wide])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("borrowed", [False, True])
def test_chunks_are_summed_in_float32(autocast, borrowed):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer = nn.Linear(WIDTH, VOCAB, bias=False).to(dtype)
    head, row, gradients = (
        Borrower(layer) if borrowed else layer,
        torch.randn(1, WIDTH).to(dtype),
        [],
    )
    for count in (1, 600):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = suregrad.ChunkedLoss(head, SUM, num_chunks=600)(
                row.repeat(count, 1), torch.zeros(count).long()
            )
        gradients += torch.autograd.grad(loss / count, layer.weight)
    assert_close(*gradients, 0.01)


def test_one_chunks_output_is_alive_at_a_time_and_dropout_repeats():
    head, outputs = nn.Sequential(nn.Linear(WIDTH, 40), nn.Dropout()), []
    hidden = torch.randn(40, WIDTH, requires_grad=True)

    def loss_fn(output, target):
        assert all(earlier() is None for earlier in outputs)
        outputs.append(weakref.ref(output.untyped_storage()))
        return output.square().sum() / 2

    (loss := suregrad.ChunkedLoss(head, loss_fn, num_chunks=4)(hidden, hidden)).backward()
    # For a quadratic form, the gradient along the parameters is twice the value.
    along = sum((x.grad * x).sum() for x in head.parameters())
    assert_close(along, 2 * loss, 1e-5)
    assert len(outputs) == 4


@pytest.mark.parametrize(
    "loss_fn",
    [nn.MSELoss(), F.mse_loss, functools.partial(F.mse_loss, reduction="none"), torch.sub],
)
def test_a_loss_that_is_no_sum_is_refused(loss_fn):
    with pytest.raises(ValueError, match='reduction="sum"'):
        suregrad.ChunkedLoss(nn.Linear(2, 2), loss_fn)(torch.ones(4, 2), torch.ones(4, 2))


@pytest.mark.parametrize("changed", ["hidden", "weight", "target"])
def test_a_write_before_backward_raises_as_in_torch(changed):
    head, hidden, target = nn.Linear(WIDTH, VOCAB), torch.randn(6, WIDTH), torch.arange(6)
    loss = suregrad.ChunkedLoss(head, SUM)(hidden, target)
    with torch.no_grad():
        {"hidden": hidden, "weight": head.weight, "target": target}[changed].add_(1)
    with pytest.raises(RuntimeError, match="changed in place before backward"):
        loss.backward()


def test_bad_arguments():
    head = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="output module"):
        suregrad.LinearCrossEntropyLoss(head.weight)
    with pytest.raises(ValueError, match="must start with"):
        suregrad.ChunkedLoss(head, SUM)(torch.ones(2, 3, 2), torch.ones(3, 2).long())
    with pytest.raises(ValueError, match="num_chunks"):
        suregrad.ChunkedLoss(head, SUM, num_chunks=0)


def test_the_divisor_of_micro_batches():
    assert suregrad.global_divisor([torch.tensor([1, -100]), torch.tensor([[2, 3, 4]])]) == 4
    with pytest.raises(IndexError, match=r"target\[1\] is -1"):
        suregrad.global_divisor([torch.tensor([1, -1])])


def test_the_divisor_gives_one_batchs_mean_to_the_last_digits_of_float64():
    logits, target = torch.randn(6, 5).double(), torch.tensor([0, 4, -100, 2, 2, 1])
    shares, classes = torch.rand(6, dtype=torch.float64), torch.rand(5, dtype=torch.float64)
    divisor = suregrad.global_divisor(
        target.chunk(2), token_weights=shares.chunk(2), weight=classes
    )
    loss = functools.partial(suregrad.cross_entropy, logits, target, classes, token_weight=shares)
    assert_close(loss(divisor=divisor), loss(), 1e-14)


def test_negative_weights_have_no_divisor_unless_they_are_ignored():
    target, shares = torch.tensor([1, -100, 2]), torch.tensor([-1.0, -2.0, 3.0])
    assert suregrad.global_divisor([target], token_weights=[shares], shift=1) == 3
    with pytest.raises(ValueError, match=r"token_weight\[0\] is -1.0. Negative"):
        suregrad.global_divisor([target], token_weights=[shares])
