"""cross_entropy and CrossEntropyLoss, on logits that exist already."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import oracle
import suregrad
from strategies import LAYOUTS, ignore_some, loss_options, near, relaid, upstream_for
from support import DTYPES, GRADIENT_TOLERANCE, LOSS_TOLERANCE, assert_close, in_float64


def check_cross_entropy(runner, logits, target, upstream=None, **options):
    loss = runner.call(suregrad.cross_entropy, logits, target, **options)
    exact = in_float64(logits)
    classes_last = exact.movedim(1, -1) if exact.ndim > 2 else exact
    expected = oracle.linear_cross_entropy(classes_last, None, target, **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_close(loss, expected, LOSS_TOLERANCE, "loss")
    upstream = torch.ones_like(loss) if upstream is None else upstream
    (gradient,) = torch.autograd.grad(loss, logits, upstream)
    assert gradient.dtype == logits.dtype
    (wanted,) = torch.autograd.grad(expected, exact, upstream.double())
    assert_close(gradient, wanted, GRADIENT_TOLERANCE[logits.dtype], "gradient")
    return gradient


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_random_problems_match_float64(runner, dtype, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    classes = draw(st.one_of(st.integers(3, 40), near(512, 2048), st.just(9000)))
    shape = draw(st.sampled_from([(13,), (70,), (2, 9), (2, 3, 6)]))
    logits = 2 * torch.randn(shape[0], classes, *shape[1:])
    logits = relaid(logits.to(dtype).requires_grad_(), draw(LAYOUTS))
    target = torch.randint(classes, shape)
    options = draw(loss_options(target, classes))
    options["ignore_index"] = ignore_some(draw, target, classes)
    upstream = upstream_for(dtype, shape if options["reduction"] == "none" else ())
    # Rounding one 16-bit value can be off by more than the tolerance, so no token may dominate.
    upstream = upstream.sign() * upstream.abs().max() * (1 + torch.rand(upstream.shape))
    check_cross_entropy(runner, logits, target, upstream, **options)


@pytest.mark.parametrize("shape", [(7,), (5, 7), (5, 7, 3), (5, 7, 3, 2)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_shapes_and_options_are_those_of_torch(runner, shape, reduction):
    logits = torch.randn(shape)
    target = torch.randint(7, (shape[0], *shape[2:]) if len(shape) > 1 else ())
    options = {"reduction": reduction, "label_smoothing": 0.1}
    weight = torch.rand(7)
    loss = runner.call(suregrad.cross_entropy, logits, target, weight, **options)
    assert_close(loss, F.cross_entropy(logits, target, weight, **options), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["spread 6", "offset", "confident", "masked"])
def test_hard_logits(runner, dtype, kind):
    logits, target = torch.randn(64, 5000), torch.randint(2500, 5000, (64,))
    if kind == "confident":
        logits.scatter_(1, target[:, None], logits.logsumexp(1, keepdim=True) + math.log(9999))
    elif kind == "masked":
        logits[:, :2500] = -math.inf
    else:
        logits = logits * 6 if kind == "spread 6" else logits - 100
    check_cross_entropy(runner, logits.to(dtype).requires_grad_(), target, torch.tensor(30_000.0))


@pytest.mark.parametrize("offset", [1e6, 1e36])
@pytest.mark.parametrize("classes", [1, 2049, 9000])
def test_smoothing_survives_a_large_offset(runner, offset, classes):
    logits, target = torch.randn(4, classes) + offset, torch.tensor([0, classes - 1] * 2)
    options = {"label_smoothing": 0.1, "weight": torch.rand(classes)}
    expected = oracle.linear_cross_entropy(logits.double(), None, target, **options)
    assert_close(runner.call(suregrad.cross_entropy, logits, target, **options), expected, 2e-5)
    # The same logits from a head, as the bias.
    loss = runner.loss(
        torch.zeros(1, 1), torch.zeros(classes, 1), target[1:2], linear_bias=logits[1], **options
    )
    assert_close(
        loss, oracle.linear_cross_entropy(logits[1:2].double(), None, target[1:2], **options), 2e-5
    )


def test_a_saturated_softcap_keeps_its_small_gradients(runner):
    logits, target = 20 + 4 * torch.rand(8, 100), torch.randint(100, (8,))
    logits[:, ::2] *= -1
    check_cross_entropy(runner, logits.requires_grad_(), target, torch.tensor(1.0), softcap=3.0)


def test_ignored_rows_are_never_read(runner):
    logits, target = torch.randn(6, 9), torch.tensor([1, -100, 2, -100, 3, 4])
    logits[target < 0] = math.nan
    assert not check_cross_entropy(runner, logits.requires_grad_(), target)[target < 0].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_logit_is_not_hidden(runner, poison):
    logits = torch.randn(3, 40)
    logits[0, 1] = logits[1, 39] = poison
    losses = runner.call(
        suregrad.cross_entropy, logits, torch.ones(3, dtype=torch.int64), reduction="none"
    )
    assert losses.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_gradcheck(backend):
    logits, target = (
        torch.randn(3, 5, 2, dtype=torch.float64, requires_grad=True),
        torch.randint(5, (3, 2)),
    )
    options = {
        "reduction": "none",
        "label_smoothing": 0.1,
        "softcap": 2.0,
        "z_loss": 0.1,
        "backend": backend,
    }
    assert torch.autograd.gradcheck(lambda x: suregrad.cross_entropy(x, target, **options), logits)


@pytest.mark.parametrize(
    ("logits", "target", "error", "words"),
    [
        (torch.ones(2, 3, 5), torch.zeros(2, 3).long(), ValueError, r"calls for \(2, 5\)"),
        (torch.ones(2, 0), torch.zeros(2).long(), ValueError, "at least one class"),
        (torch.ones(2, 3), torch.ones(2, 4) / 4, TypeError, "class probabilities"),
        (torch.ones(2, 3, 2), torch.tensor([[0, 0], [3, 0]]), IndexError, r"target\[1, 0\] is 3"),
    ],
)
def test_bad_arguments_are_named(logits, target, error, words):
    with pytest.raises(error, match=words):
        suregrad.cross_entropy(logits, target)


def test_the_module_is_the_function_with_its_options():
    logits, target, weight = torch.randn(6, 9), torch.randint(9, (6,)), torch.rand(9)
    per_call = {"token_weight": torch.rand(6), "divisor": 4}
    module = suregrad.CrossEntropyLoss(weight, label_smoothing=0.1, softcap=3.0)
    expected = suregrad.cross_entropy(
        logits, target, weight, label_smoothing=0.1, softcap=3.0, **per_call
    )
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(each(logits, target, **per_call), expected)
    assert list(module.state_dict()) == list(torch.nn.CrossEntropyLoss(weight).state_dict())
    module.reduction = "none"
    assert module(logits, target).shape == (6,)
    with pytest.raises(TypeError, match="no option 'smoothing'"):
        suregrad.CrossEntropyLoss(smoothing=0.1)
