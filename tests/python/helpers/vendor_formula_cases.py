"""Cases for the operators of accelerators. The CPU runs imitations of them."""

import functools

import torch
from torch import nn

import vendor_attention  # noqa: F401 (fills KERNELS)
from suregrad._core import torch_private
from vendor_kernels import KERNELS

aten = torch.ops.aten
IMITATIONS = KERNELS
RELU, TANH, LSTM, GRU = range(4)
# What a kernel saves for its own backward, in a form of its own. It shows in the gradients.
NOT_COMPARED = {
    **dict.fromkeys(("_cudnn_rnn.", "miopen_rnn.", "_lstm_mps."), range(3, 6)),
    **dict.fromkeys(("_flash_attention_forward.", "_efficient_attention_forward."), range(2, 9)),
    "_cudnn_attention_forward.": range(1, 9),
    "_scaled_dot_product_fused_attention_overrideable.": [1],
}


def call(name, **given):
    """Calls an operator with those of these arguments that it takes. Others default to None."""
    operation = getattr(aten, name).default
    given["self"] = given.get("input")
    arguments = operation._schema.arguments
    return operation(**{x.name: given.get(x.name, x.default_value) for x in arguments})


def _like(p, x):
    return p.normal(x.numel()).view(x.shape)


def _linear(p, rows=None, outputs=None, mask=(True, True, True)):
    rows, outputs = rows or (4, p.tokens // 4), (p.width + 8,) if outputs is None else outputs
    x, weight = p.normal(*rows, p.width), p.normal(*outputs, p.width)
    y = aten.linear(x, weight, p.normal(*outputs or [1]) if mask[2] else None)
    aten.linear_backward(x, _like(p, y), weight, list(mask))


def _convolution(name, backward, p, groups=1, transposed=False, dims=2, mask=(True, True, True)):
    transposed, into, out = transposed or "transpose" in name, 12, 24
    groups, dims = into if "depthwise" in name else groups, 3 if "3d" in name else dims
    kernel, sides = [3, 2, 2][:dims], [p.side // (dims - 1 or 1) + x for x in range(dims)]
    weight = p.normal(*((into, out // groups) if transposed else (out, into // groups)), *kernel)
    given = {"input": p.normal(8, into, *sides), "weight": weight, "bias": p.normal(out)}
    given |= {"stride": [2, 1, 1][:dims], "padding": [1, 0, 1][:dims], "dilation": [1, 2, 1][:dims]}
    given |= {"output_padding": [int(transposed), 0, 0][:dims], "transposed": transposed}
    given |= {"groups": groups, "kernel_size": kernel, "alpha": 0.5}
    given |= dict.fromkeys(("benchmark", "deterministic", "allow_tf32"), False)
    if "add_relu" in name:
        given["z"] = _like(p, call(name.replace("add_", ""), **given))
    y = call(name, **given)
    if backward:
        mask = mask[: len(getattr(aten, backward).default._schema.returns)]
        call(backward, **given, grad_output=_like(p, y), output_mask=mask)


def _max_pool(p, *options):
    x = p.image().detach().relu()  # some windows are ties
    aten.max_pool2d_backward(_like(p, aten.max_pool2d(x, *options)), x, *options)


def _grid_sample(p):
    x, grid = p.image(4).detach(), p.uniform(-1.2, 1.2, 8, p.side, 5, 2)
    aten.cudnn_grid_sampler_backward(x, grid, _like(p, aten.cudnn_grid_sampler(x, grid)))


def _sync_batch_norm(p):
    x, weight, upstream = p.image().detach(), p.normal(32), p.image().detach()
    pairs = zip(aten.batch_norm_stats(x, 1e-5), aten.batch_norm_stats(x * 2 + 1, 1e-5), strict=True)
    ranks, running = [torch.stack(x) for x in pairs], (p.normal(32), p.uniform(0.5, 2, 32))
    counts = torch.tensor([x.numel() // 32, 50], dtype=torch.int32)
    aten.batch_norm_gather_stats(x, *ranks, *running, 0.3, 1e-5, 50)
    both = aten.batch_norm_gather_stats_with_counts(x, *ranks, *running, 0.3, 1e-5, counts.float())
    aten.batch_norm_elemt(x, weight, p.normal(32), *both, 1e-5)
    sums = aten.batch_norm_backward_reduce(upstream, x, *both, weight, True, True, True)[:2]
    aten.batch_norm_backward_elemt(upstream, x, *both, weight, *sums, counts)


def _cell(kind, p, bias=True):
    rows, gates = p.tokens // 2, 64 * (4 if kind == "lstm" else 3)
    sums, state = [p.normal(rows, gates) for _ in "ih"], p.normal(rows, 64)
    biases = [p.normal(gates) for _ in "ih"] if bias else []
    *new, workspace = getattr(aten, f"_thnn_fused_{kind}_cell")(*sums, state, *biases)
    if kind == "gru":
        return aten._thnn_fused_gru_cell_backward(_like(p, state), workspace, bias)
    upstream = _like(p, state), _like(p, state) if bias else None
    return aten._thnn_fused_lstm_cell_backward_impl(*upstream, state, new[1], workspace, bias)


def rnn(name, p, mode=LSTM, packed=False, mask=(True,) * 4, upstream=(0, 1, 2), **options):
    """`options` are those of `torch.nn.LSTM`. `upstream` lists the outputs that have a gradient."""
    steps, batch = 3 + p.length // 32, options.pop("batch", 5)
    units = options.pop("hidden_size", min(p.width, 48))
    with torch_private.unobserved():
        layer = (nn.RNN, nn.RNN, nn.LSTM, nn.GRU)[mode](7, units, **options).to(p.dtype)
    weights, count = [x.detach() for x in layer.parameters()], len(layer.all_weights)
    sizes = [batch - batch * step // steps for step in range(steps)] if packed else []
    rows = [sum(sizes)] if packed else [batch, steps] if layer.batch_first else [steps, batch]
    h = p.normal(count, batch, layer.proj_size or units, std=0.5)
    c = p.normal(count, batch, units) if mode == LSTM else None
    given = {**vars(layer), "mode": mode, "train": True, "batch_sizes": sizes}
    given |= {"input": p.normal(*rows, 7), "hx": [h, c] if "mps" in name else h, "cx": c}
    given |= {"weight": weights, "params": weights, "weight_stride0": len(weights) // count}
    given |= {
        "has_biases": layer.bias,
        "output_mask": [*mask[:2], mask[2] and mode == LSTM, mask[3]],
    }
    results = call(name, **given)
    to = [_like(p, x) if n in upstream and x.numel() else None for n, x in enumerate(results[:3])]
    given |= {"grad_output": to[0], "grad_y": to[0], "grad_hy": to[1], "grad_cy": to[2]}
    saved = ("z_state", "cell_state_fwd", "layersOutputs") if "mps" in name else ()
    given |= dict(zip(saved or ("reserve", "weight_buf"), results[3:], strict=True))
    backward = "lstm_mps_backward" if "mps" in name else f"{name}_backward"
    return call(backward, **given, output=results[0])


def attention(name, p, heads=(4, 4, 4), extra_keys=0, bias=None, packed=False, **options):
    """`bias` says which of the mask's four dimensions are not broadcast."""
    queries, keys = p.length + 3, p.length + 3 + extra_keys
    given = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
    given |= {"compute_log_sumexp": True, "custom_mask_type": 0, "bias_requires_grad": bool(bias)}
    given |= {"grad_input_mask": [True, True, True, bool(bias)], **options}
    given |= {"max_q": queries, "max_k": keys, "max_seqlen_q": queries, "max_seqlen_k": keys}
    sizes = zip(heads, (queries, keys, keys), strict=True)
    for role, (count, length) in zip(("query", "key", "value"), sizes, strict=True):
        x = p.normal(1 if packed else 2, count, length, 32)
        is_swapped = not name.startswith("_scaled") and (packed or "cudnn" not in name)
        x = x.transpose(1, 2) if is_swapped else x
        given[role] = x[0] if packed and "efficient" not in name else x
    if packed:  # the last token is in no sequence
        for side, length in (("q", queries), ("k", keys)):
            starts = torch.tensor([0, 3, length // 2 + 1, length - 1], dtype=torch.int32)
            given[f"cum_seq_{side}"] = given[f"cu_seqlens_{side}"] = starts
    if bias:
        full = zip((2, heads[0], queries, keys), bias, strict=True)
        mask = p.normal(*(size if is_kept else 1 for size, is_kept in full))
        given |= dict.fromkeys(("attn_bias", "bias", "attn_mask"), mask)
    out, logsumexp, *_ = call(name, **given)
    if "mps" in name or not given["compute_log_sumexp"]:
        return None
    given |= dict.fromkeys(("grad_out", "grad_out_"), _like(p, out))
    given["grad_logsumexp"] = _like(p, logsumexp).float() if options.get("merged") else None
    unused = dict.fromkeys(("philox_seed", "philox_offset", "rng_state", "unused"), torch.empty(0))
    backward = name.removesuffix("_forward") + "_backward"
    return call(backward, **given, **unused, out=out, logsumexp=logsumexp)


def _adagrad(p):
    x, squares, step = p.normal(), p.uniform(0.1, 1), torch.tensor(3.0)
    options = {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.3, "eps": 1e-6, "maximize": True}
    aten._fused_adagrad_([x], [p.normal()], [squares], [step], **options)


def _variants(function, name, *arguments, **variants):
    """Cases named "operator.variant", so that a torch without the operator leaves them out."""
    partial = functools.partial(function, *arguments)
    return {f"{name}.{key}": functools.partial(partial, **each) for key, each in variants.items()}


def _convolutions():
    backwards = {
        "_mps_convolution": "mps_convolution_backward",
        "_mps_convolution_transpose": "mps_convolution_transpose_backward",
        "convolution_overrideable": "convolution_backward_overrideable",
    }
    found = {}
    for name in (x for x in KERNELS if "conv" in x and "backward" not in x):
        variants = {"plain": {}}
        if "depthwise" not in name and "relu" not in name:
            variants["grouped"] = {"groups": 4, "mask": (False, True, False)}
        if "overrideable" in name:
            variants["transposed"] = {"transposed": True, "dims": 1, "mask": (True, False, True)}
        found |= _variants(_convolution, name, name, backwards.get(name), **variants)
    return found


def _rnns():
    deep = {"num_layers": 2, "bidirectional": True}
    lstms = {"deep": deep | {"batch_first": True}, "plain": {"bias": False, "upstream": (1,)}}
    others = {
        "gru": {"mode": GRU, "packed": True, "batch_first": True, **deep},
        "tanh": {"mode": TANH, "num_layers": 2, "mask": (True, False, False, True)},
        "relu": {"mode": RELU, "bidirectional": True, "upstream": (0,)},
        "frozen": {"packed": True, "mask": (True, True, True, False), **deep},
    }
    projections = {
        "projected": {"proj_size": 6, "packed": True, **deep},
        "projected_without_bias": {"proj_size": 6, "bias": False},
    }
    return {
        **_variants(rnn, "_lstm_mps", "_lstm_mps", **lstms),
        **_variants(rnn, "miopen_rnn", "miopen_rnn", **lstms, **others),
        **_variants(rnn, "_cudnn_rnn", "_cudnn_rnn", **lstms, **others, **projections),
    }


def _attentions():
    causal, grouped = {"is_causal": True}, {"heads": (4, 2, 2), "scale": 0.3}
    longer, packed = {"extra_keys": 6}, {"packed": True}
    biased = {"bias": (1, 1, 1, 1), **longer}
    shared = {"bias": (0, 1, 0, 1), **grouped}
    variants = {
        "_scaled_dot_product_flash_attention": [grouped, causal | longer],
        "_scaled_dot_product_efficient_attention": [
            biased,
            causal | longer,
            {"compute_log_sumexp": False},
        ],
        "_scaled_dot_product_cudnn_attention": [biased | {"heads": (4, 2, 1)}, causal | longer],
        "_scaled_dot_product_fused_attention_overrideable": [biased, shared, causal | longer],
        "_scaled_dot_product_attention_math_for_mps": [biased, shared, causal | longer],
        "_flash_attention_forward": [
            causal | grouped | {"extra_keys": -2},
            packed | causal | longer | grouped,
            packed | {"window_size_left": 3, "window_size_right": 1, "merged": True},
        ],
        "_efficient_attention_forward": [
            biased,
            packed | longer | {"custom_mask_type": 1},
            longer | {"custom_mask_type": 2, "window_size": 4},
        ],
        "_cudnn_attention_forward": [biased, packed | causal],
    }
    return {
        f"{name}.{number}": functools.partial(attention, name, **options)
        for name, listed in variants.items()
        for number, options in enumerate(listed)
    }


DIRECT = {
    **_variants(
        _linear,
        "linear",
        plain={},
        frozen={"mask": (True, False, False), "rows": (9,)},
        bias_alone={"mask": (False, False, True)},
        vector={"outputs": (), "mask": (True, True, False)},
    ),
    **_convolutions(),
    "max_pool2d.plain": lambda p: _max_pool(p, [2, 2]),
    "max_pool2d.overlapping": lambda p: _max_pool(p, [3, 3], [2, 1], [1, 1], [1, 2], True),
    "cudnn_grid_sampler": _grid_sample,
    "batch_norm_stats": _sync_batch_norm,
    "_fused_dropout": lambda p: aten._fused_dropout(p.normal(), 0.7),
    "_masked_scale": lambda p: aten._masked_scale(p.normal(), p.mask().byte(), 1.25),
    "_fused_adagrad": _adagrad,
    "linalg__powsum": lambda p: aten.linalg__powsum(p.normal(), 3, [1]),
    "_foreach_powsum": lambda p: aten._foreach_powsum([p.normal(), p.normal(p.width)], 2),
    **_variants(_cell, "_thnn_fused_lstm_cell", "lstm", plain={}, without_bias={"bias": False}),
    **_variants(_cell, "_thnn_fused_gru_cell", "gru", plain={}, without_bias={"bias": False}),
    **_rnns(),
    **_attentions(),
}
