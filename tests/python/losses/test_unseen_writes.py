"""A write that autograd does not see comes between forward and backward.

The result must be the gradient of what forward saw, or an error.
"""

import pytest
import torch
from torch import nn

import oracle
import suregrad
from support import assert_close, gradients_of, in_float64, random_problem

TOKENS, WIDTH, VOCAB = 24, 16, 50
CHANGED = "has changed since forward"


def given():
    hidden, weight, target = random_problem(TOKENS, WIDTH, VOCAB)
    floats = {"x": hidden, "w": weight, "b": torch.randn(VOCAB, requires_grad=True)}
    floats |= {"classes": torch.rand(VOCAB), "scale": torch.rand(TOKENS) + 0.5}
    floats |= {"teacher": torch.randn(TOKENS, WIDTH), "q": torch.rand(TOKENS, VOCAB).softmax(-1)}
    return floats | {"logits": torch.randn(TOKENS, VOCAB, requires_grad=True), "y": target}


def mean(lib, x, w, b, y, **options):
    return lib.linear_cross_entropy(x, w, y, linear_bias=b, **options)


def smoothed(lib, x, w, y, classes, scale, **options):
    options |= {"weight": classes, "logit_scale": scale, "label_smoothing": 0.1}
    return lib.linear_cross_entropy(x, w, y, reduction="none", **options)


def entropy(lib, x, w, y, **options):
    return lib.token_stats(x, w, y, **options)[1]


def of_logits(lib, logits, y, **options):
    if lib is oracle:
        return oracle.linear_cross_entropy(logits, None, y)
    return suregrad.cross_entropy(logits, y, **options)


def of_ids(lib, x, w, y, **options):
    return lib.token_logprobs(x, w, y[:, None], **options)


def of_probabilities(lib, x, w, q, **options):
    loss = oracle.cross_entropy_of_probabilities if lib is oracle else lib.linear_cross_entropy
    return loss(x, w, q, reduction="none", **options)


def divergence(lib, x, w, teacher, **options):
    return lib.linear_divergence(x, w, teacher, w.detach(), reduction="none", **options)


CALLS = mean, smoothed, entropy, of_logits, of_ids, of_probabilities, divergence


def tensors_for(call):
    names = call.__code__.co_varnames[: call.__code__.co_argcount]
    return {name: x for name, x in given().items() if name in names}


def exact_gradients(call, tensors):
    exact = {name: in_float64(x) if x.is_floating_point() else x for name, x in tensors.items()}
    return gradients_of(call(oracle, **exact), exact)


def in_numpy(tensor):
    buffer = tensor.detach().numpy().copy()
    return torch.from_numpy(buffer).requires_grad_(tensor.requires_grad), buffer


def assert_right_or_refused(result, tensors, expected):
    for _ in range(2):  # the first backward may only scale what forward has computed
        try:
            found = gradients_of(result, tensors, retain_graph=True)
        except RuntimeError as error:
            if CHANGED not in str(error):
                raise
            return
        for name, gradient in found.items():
            assert_close(gradient, expected[name], 2e-5, name)


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("call", CALLS)
def test_a_numpy_buffer_is_refilled(call, backend):
    for name in tensors_for(call):
        tensors = tensors_for(call)
        expected = exact_gradients(call, tensors)
        tensors[name], buffer = in_numpy(tensors[name])
        result = call(suregrad, **tensors, backend=backend)
        for key, gradient in gradients_of(result, tensors, retain_graph=True).items():
            assert_close(gradient, expected[key], 2e-5, key)
        result = call(suregrad, **tensors, backend=backend)
        buffer[7] = buffer[8]
        assert_right_or_refused(result, tensors, expected)


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("call", CALLS)
def test_data_is_replaced(call, backend):
    tensors = tensors_for(call)
    expected, result = exact_gradients(call, tensors), call(suregrad, **tensors, backend=backend)
    for name, other in tensors_for(call).items():
        tensors[name].data = other.detach()
    for _ in range(2):
        for name, gradient in gradients_of(result, tensors, retain_graph=True).items():
            assert_close(gradient, expected[name], 2e-5, name)


@pytest.mark.parametrize("call", [mean, entropy, divergence])
def test_a_weight_is_stepped_through_its_data(call):
    tensors = tensors_for(call)
    expected, result = exact_gradients(call, tensors), call(suregrad, **tensors)
    tensors["w"].data.mul_(0.9)
    assert_right_or_refused(result, tensors, expected)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_compiled(backend):
    compiled = torch.compile(
        lambda x, w, y: suregrad.token_stats(x, w, y).entropy, backend=backend, fullgraph=True
    )
    hidden, weight, target = random_problem(TOKENS, WIDTH, VOCAB)
    (hidden, buffer), weight = in_numpy(hidden), nn.Parameter(weight)
    for name, change in (
        ("input", lambda: buffer.fill(1)),
        ("linear_weight", lambda: setattr(weight, "data", weight.detach() * 2)),
    ):
        compiled(hidden, weight, target).sum().backward()
        result = compiled(hidden, weight, target)
        change()
        with pytest.raises(RuntimeError, match=f"{name} {CHANGED}"):
            result.sum().backward()


def test_a_large_weight_and_strided_hidden_states_in_numpy():
    (hidden, states), (weight, rows) = map(in_numpy, random_problem(9, 128, 5000)[:2])
    for name, buffer in (("input", states[3]), ("linear_weight", rows[:, 64:96])):
        result = entropy(suregrad, hidden[:, ::2], weight[:, 64:], torch.arange(9))
        buffer += 1
        with pytest.raises(RuntimeError, match=f"{name} {CHANGED}"):
            result.sum().backward()


def test_hooks_may_round_what_is_saved():
    tensors = tensors_for(entropy)

    def pack(x):
        return x.half() if x is not None and x.shape == (VOCAB, WIDTH) else x

    with torch.autograd.graph.saved_tensors_hooks(
        pack, lambda x: x.float() if x.dtype == torch.half else x
    ):
        result = entropy(suregrad, **tensors)
    assert_close(gradients_of(result, tensors)["x"], exact_gradients(entropy, tensors)["x"], 0.01)


@pytest.mark.parametrize("call", [mean, divergence])
def test_a_double_backward_still_reaches_its_refusal(call):
    tensors = tensors_for(call)
    loss = call(suregrad, **tensors).sum()
    penalty = gradients_of(loss, tensors, create_graph=True)["x"].square().sum()
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(loss + penalty, tensors["w"])


def test_the_lstm():
    layer, (input, buffer) = suregrad.LSTM(4, 6), in_numpy(torch.randn(5, 2, 4, requires_grad=True))
    exact = suregrad.LSTM(4, 6).double()
    exact.load_state_dict(layer.state_dict())
    expected = gradients_of(exact(in_float64(input))[0], dict(exact.named_parameters()))
    output, _ = layer(input)
    for parameter in layer.parameters():
        parameter.data = torch.randn_like(parameter)
    parameters = dict(layer.named_parameters())
    for name, gradient in gradients_of(output, parameters, retain_graph=True).items():
        assert_close(gradient, expected[name], 2e-5, name)
    buffer[2] = 0
    with pytest.raises(RuntimeError, match=f"input {CHANGED}"):
        output.sum().backward()
