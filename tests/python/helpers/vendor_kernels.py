"""Imitations of the operators that only accelerators have, put together from the CPU's.

They keep the real ones' layouts and leave the same outputs undefined. What a real kernel saves for
itself alone is filled with NaN. Gradients come from autograd, and not from a formula.
"""

import contextlib
import functools
import math

import torch

aten = torch.ops.aten
KERNELS = {}


def imitates(names):
    """The function gets the operator's name, and its arguments by name, with `self` as `input`."""

    def register(function):
        for name in filter(functools.partial(hasattr, aten), names.split()):
            KERNELS[name] = functools.partial(_call, function, name)
        return function

    return register


def _call(function, name, *args, **kwargs):
    schema = getattr(aten, name).default._schema.arguments
    given = {x.name: x.default_value for x in schema}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return function(name, **{"input" if key == "self" else key: x for key, x in given.items()})


@contextlib.contextmanager
def _autograd_on():
    """Kernels run below autograd, where torch has turned it off."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    guard = torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
    with guard, torch.inference_mode(False), torch.enable_grad():
        yield


def gradients(function, inputs, upstream):
    """Of each input that is not None, in its dtype. They are computed in float32."""
    with _autograd_on():
        leaves = [x if x is None else x.detach().float().clone().requires_grad_() for x in inputs]
        pairs = [(x, y) for x, y in zip(function(*leaves), upstream, strict=False) if y is not None]
        total = sum((x * y.float().clone()).sum() for x, y in pairs)
        total.backward()
    found = [x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return [x if x is None else y.to(x.dtype) for x, y in zip(inputs, found, strict=True)]


def masked(results, mask):
    return tuple(x if needed else None for x, needed in zip(results, mask, strict=False))


def garbage(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan, dtype=dtype)


# ---- Linear layers, convolution and pooling ------------------------------------------------------


@imitates("linear")
def _linear(name, input, weight, bias):
    product = torch.matmul(input, weight.t())
    return product if bias is None else product + bias


@imitates("linear_backward")
def _linear_backward(name, input, grad_output, weight, output_mask):
    inputs = input, weight, weight.new_zeros(len(weight) if weight.ndim > 1 else 1)
    return masked(gradients(lambda *x: [_linear(name, *x)], inputs, [grad_output]), output_mask)


def _convolve(name, input, weight, bias, given):
    groups = given.get("groups", input.shape[1])
    transposed = given.get("transposed", "transpose" in name)
    options = [given[x] for x in ("stride", "padding", "dilation")]
    extra = given.get("output_padding", [0] * (input.ndim - 2))
    return torch.convolution(input, weight, bias, *options, transposed, extra, groups)


@imitates(
    "cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu "
    "cudnn_convolution_add_relu miopen_convolution miopen_convolution_transpose "
    "miopen_depthwise_convolution miopen_convolution_relu miopen_convolution_add_relu "
    "_mps_convolution _mps_convolution_transpose convolution_overrideable _conv_depthwise2d "
    "conv_depthwise3d"
)
def _convolution(name, input, weight, bias=None, z=None, alpha=None, **given):
    result = _convolve(name, input, weight, bias, given)
    result = result if z is None else result.add(z, alpha=1 if alpha is None else alpha)
    return result.relu() if "relu" in name else result


@imitates(
    "mps_convolution_backward mps_convolution_transpose_backward convolution_backward_overrideable"
)
def _convolution_backward(name, input, grad_output, weight, output_mask, **given):
    inputs = input, weight, weight.new_zeros(grad_output.shape[1])
    found = gradients(lambda *x: [_convolve(name, *x, given)], inputs, [grad_output])
    return masked(found, output_mask)


@imitates("cudnn_grid_sampler")
def _grid_sample(name, input, grid):
    found = torch.nn.functional.grid_sample(input.float(), grid.float(), align_corners=True)
    return found.to(input.dtype)


@imitates("cudnn_grid_sampler_backward")
def _grid_sample_backward(name, input, grid, grad_output):
    return tuple(gradients(lambda *x: [_grid_sample(name, *x)], [input, grid], [grad_output]))


@imitates("max_pool2d")
def _max_pool(name, input, **options):
    return aten.max_pool2d_with_indices(input, **options)[0]


@imitates("max_pool2d_backward")
def _max_pool_backward(name, grad_output, input, **options):
    return gradients(lambda x: [_max_pool(name, x, **options)], [input], [grad_output])[0]


# ---- Dropout and SyncBatchNorm -------------------------------------------------------------------


@imitates("_fused_dropout")
def _dropout(name, input, p, generator):
    mask = torch.rand(input.shape) < p
    return torch.where(mask, input / p, 0), mask.byte()


@imitates("_masked_scale")
def _masked_scale(name, input, mask, scale):
    return torch.where(mask.bool(), input * scale, 0)


def _by_channel(x):
    return x.float().transpose(0, 1).flatten(1)


@imitates("batch_norm_stats")
def _statistics(name, input, eps):
    return aten.native_batch_norm(input.float(), None, None, None, None, True, 0.0, eps)[1:]


@imitates("batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def _gather(name, input, mean, invstd, running_mean, running_var, momentum, eps, **sizes):
    counts = sizes["counts"] if "counts" in sizes else torch.full([len(mean)], sizes["count"])
    counts, total = counts.double()[:, None], counts.sum().item()
    centre = (mean * counts).sum(0) / total
    squares = ((invstd.double() ** -2 - eps + mean.double() ** 2) * counts).sum(0)
    variance = squares / total - centre**2
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * centre)
        running_var.copy_((1 - momentum) * running_var + momentum * variance * total / (total - 1))
    return centre.float(), (variance + eps).rsqrt().float()


@imitates("batch_norm_elemt")
def _normalize(name, input, weight, bias, mean, invstd, eps):
    weight, bias = (x if x is None else x.float() for x in (weight, bias))
    found = aten.native_batch_norm(input.float(), weight, bias, mean, invstd**-2, False, 0.0, 0.0)
    return found[0].to(input.dtype)


@imitates("batch_norm_backward_reduce")
def _reduce(name, grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g):
    statistics = None, None, None, mean, invstd, True, 0.0, [False, True, True]
    _, scale, shift = aten.native_batch_norm_backward(grad_out.float(), input.float(), *statistics)
    return masked(
        [shift, scale / invstd, scale, shift.clone()], [input_g, input_g, weight_g, bias_g]
    )


@imitates("batch_norm_backward_elemt")
def _backward_elemt(name, grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    upstream, x = (each.float().movedim(1, -1) for each in (grad_out, input))
    found = upstream - (sum_dy + (x - mean) * sum_dy_xmu * invstd**2) / count.sum()
    return (found * invstd * (1 if weight is None else weight)).movedim(-1, 1).to(input.dtype)


# ---- Recurrent networks --------------------------------------------------------------------------


def _cell(kind, input_gates, hidden_gates, state, biases):
    """torch's own cell, with weights that pick the gates' sums out of its input."""
    size, width = input_gates.shape[1], state.shape[1]
    biases = [x if x is None else x.float() for x in biases]
    if kind == "lstm":
        sums, states = input_gates.float() + hidden_gates.float(), [state.float()] * 2
        return torch.lstm_cell(sums, states, torch.eye(size), torch.zeros(size, width), *biases)
    # The GRU's hidden sums arrive as a bias, which differs from row to row.
    hidden = hidden_gates.float() + (0 if biases[1] is None else biases[1])
    given = input_gates.float() + (0 if biases[0] is None else biases[0]), state.float()
    return [torch.gru_cell(*given, torch.eye(size), torch.zeros(size, width), None, hidden)]


@imitates("_thnn_fused_lstm_cell")
def _lstm_cell(name, input_gates, hidden_gates, cx, input_bias, hidden_bias):
    sums = input_gates.float() + hidden_gates
    i, f, g, o = (sums if input_bias is None else sums + input_bias + hidden_bias).chunk(4, 1)
    workspace = torch.cat([i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()], 1)
    found = _cell("lstm", input_gates, hidden_gates, cx, [input_bias, hidden_bias])
    return tuple(x.to(cx.dtype) for x in (*found, workspace))


@imitates("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(name, grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.float().chunk(4, 1)
    to_h, to_c = (torch.zeros(cx.shape) if x is None else x.float() for x in (grad_hy, grad_cy))
    to_c = to_c + aten.tanh_backward(to_h * o, cy.float().tanh())
    parts = [aten.sigmoid_backward(to_c * g, i), aten.sigmoid_backward(to_c * cx, f)]
    parts += [aten.tanh_backward(to_c * i, g), aten.sigmoid_backward(to_h * cy.float().tanh(), o)]
    to_gates = torch.cat(parts, 1).to(cx.dtype)
    return to_gates, (to_c * f).to(cx.dtype), to_gates.sum(0) if has_bias else None


@imitates("_thnn_fused_gru_cell")
def _gru_cell(name, input_gates, hidden_gates, hx, input_bias, hidden_bias):
    pairs = (input_gates, input_bias), (hidden_gates, hidden_bias)
    a, b = ((x.float() + (0 if bias is None else bias)).chunk(3, 1) for x, bias in pairs)
    reset, update = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    workspace = torch.cat([reset, update, (a[2] + reset * b[2]).tanh(), hx.float(), b[2]], 1)
    [hy] = _cell("gru", input_gates, hidden_gates, hx, [input_bias, hidden_bias])
    return hy.to(hx.dtype), workspace.to(hx.dtype)


@imitates("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(name, grad_hy, workspace, has_bias):
    reset, update, new, hx, from_hidden = workspace.float().chunk(5, 1)
    to_new = aten.tanh_backward(grad_hy * (1 - update), new)
    both = [aten.sigmoid_backward(to_new * from_hidden, reset)]
    both += [aten.sigmoid_backward(grad_hy * (hx - new), update)]
    gates = [torch.cat([*both, x], 1).to(grad_hy.dtype) for x in (to_new, to_new * reset)]
    biases = masked([x.sum(0) for x in gates], [has_bias] * 2)
    return *gates, (grad_hy * update).to(grad_hy.dtype), *biases


def _network(given, input, hx, cx, *weights):
    """Step by step in the tensors' dtype, so that every intermediate value is rounded."""
    function = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][given.get("mode", 2)]
    has_biases = given["has_biases"] if "has_biases" in given else given["weight_stride0"] > 3
    options = has_biases, given["num_layers"], given["dropout"], given["train"]
    arguments = hx if cx is None else [hx, cx], weights, *options, given["bidirectional"]
    if given.get("batch_sizes"):
        return function(input, torch.tensor(given["batch_sizes"]), *arguments)
    # Once torch's own test utilities are imported, torch.backends refuses to have its flags set.
    before = torch.backends.mkldnn.enabled
    torch._C._set_mkldnn_enabled(False)
    try:
        return function(input, *arguments, given["batch_first"])
    finally:
        torch._C._set_mkldnn_enabled(before)


def _network_gradients(given, inputs, upstream):
    """In the forward's dtype, whose ReLUs are on the same side of 0 as the forward's were."""
    dtype = inputs[0].dtype

    def forward(*leaves):
        return _network(given, *(x if x is None else x.to(dtype) for x in leaves))

    return gradients(forward, inputs, upstream)


@imitates("_cudnn_rnn miopen_rnn")
def _rnn(name, input, hx, cx, weight, **given):
    output, hy, *cy = _network(given, input, hx, cx, *weight)
    reserve, buffer = torch.randint(256, [100], dtype=torch.uint8), garbage(9, dtype=input.dtype)
    return output, hy, cy[0] if cy else input.new_empty(0), reserve, buffer


@imitates("_cudnn_rnn_backward miopen_rnn_backward")
def _rnn_backward(name, input, hx, cx, weight, output_mask, **given):
    upstream = [given[x] for x in ("grad_output", "grad_hy", "grad_cy")]
    found = _network_gradients(given, [input, hx, cx, *weight], upstream)
    return *masked(found[:3], output_mask), found[3:] if output_mask[3] else []


@imitates("_lstm_mps")
def _lstm_mps(name, input, hx, params, **given):
    return *_network(given, input, *hx, *params), *(garbage(3, dtype=input.dtype) for _ in "abc")


@imitates("lstm_mps_backward")
def _lstm_mps_backward(name, grad_y, grad_hy, grad_cy, input, hx, params, **given):
    found = _network_gradients(given, [input, *hx, *params], [grad_y, grad_hy, grad_cy])
    return found[0], found[1:3], found[3:]
