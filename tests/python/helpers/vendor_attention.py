"""Imitations of the accelerators' attention operators. A pack's sequences are taken one by one."""

import itertools
import math

import torch
from torch.nn import functional as F

from vendor_kernels import garbage, gradients, imitates, masked

aten = torch.ops.aten


def _band(name, given, queries, keys):
    kind = given.get("custom_mask_type", int(bool(given.get("is_causal"))))
    diagonal = keys - queries if kind == 2 or "flash" in name else 0
    left, right = given.get("window_size_left"), 0 if kind else given.get("window_size_right")
    left = given["window_size"] - 1 if given.get("window_size") else left
    band = torch.ones(queries, keys, dtype=torch.bool)
    band = band if right in (None, -1) else band.tril(diagonal + right)
    return band if left in (None, -1) else band.triu(diagonal - left)


def _attend(name, given, query, key, value, bias):
    """The output and the logsumexp, of float32 tensors that have their heads first."""
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    mask = torch.where(_band(name, given, query.shape[-2], key.shape[-2]), 0.0, -math.inf)
    if bias is not None:
        mask = mask + (bias if bias.is_floating_point() else torch.where(bias, 0.0, -math.inf))
    scores = query @ key.mT * (given["scale"] or query.shape[-1] ** -0.5)
    if "mps" in name:  # it rounds the scores
        scores = scores.to(given["query"].dtype).float()
    is_empty = (mask == -math.inf).all(-1, keepdim=True)
    scores = (scores + mask).masked_fill(is_empty, 0)
    weights = F.dropout(scores.softmax(-1).masked_fill(is_empty, 0), given["dropout_p"])
    return weights @ value, scores.logsumexp(-1).masked_fill(is_empty[..., 0], math.inf)


def _bounds(name, given):
    """Each packed sequence's queries and keys. None if there is no pack."""
    starts = [given.get(f"cum_seq_{x}", given.get(f"cu_seqlens_{x}")) for x in "qk"]
    if name.startswith("_scaled") or starts[0] is None:
        return None
    return list(zip(*(itertools.pairwise(x.tolist()) for x in starts), strict=True))


def _forward(name, given, *tensors):
    *tensors, bias = (x.float() if x is not None and x.is_floating_point() else x for x in tensors)
    bounds = _bounds(name, given)
    if name.startswith("_scaled") or ("cudnn" in name and bounds is None):
        return _attend(name, given, *tensors, bias)
    query, key, value = (x.transpose(-2, -3) for x in tensors)
    if bounds is None:
        output, logsumexp = _attend(name, given, query, key, value, bias)
        return output.transpose(-2, -3), logsumexp
    parts = [
        _attend(name, given, query[..., a:b, :], key[..., c:d, :], value[..., c:d, :], None)
        for (a, b), (c, d) in bounds
    ]
    outputs, sums = zip(*parts, strict=True)
    unused = query.shape[-2] - bounds[-1][0][1]
    output = F.pad(torch.cat(outputs, -2), (0, 0, 0, unused), value=7.0).transpose(-2, -3)
    if "efficient" in name:
        longest = max(x.shape[-1] for x in sums)
        return output, torch.cat([F.pad(x, (0, longest - x.shape[-1])) for x in sums])
    return output, F.pad(torch.cat(sums, -1), (0, unused), value=7.0)


def _tensors(given):
    bias = next((given[x] for x in ("attn_bias", "bias", "attn_mask") if x in given), None)
    return given["query"], given["key"], given["value"], bias


def _saved(name, given, logsumexp):
    if "mps" in name:
        return torch.empty(0)
    if "overrideable" in name:
        return garbage(*logsumexp.shape)
    if not given.get("compute_log_sumexp", True):
        return None if "cudnn" in name else logsumexp[..., :0]
    if "cudnn" in name:
        return (logsumexp if logsumexp.ndim == 3 else logsumexp.T)[..., None].contiguous()
    padding = -logsumexp.shape[-1] % 32 if "efficient" in name else 0
    return F.pad(logsumexp, (0, padding), value=math.inf)


@imitates(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable "
    "_scaled_dot_product_attention_math_for_mps _flash_attention_forward "
    "_efficient_attention_forward _cudnn_attention_forward"
)
def _attention(name, **given):
    output, logsumexp = _forward(name, given, *_tensors(given))
    others = getattr(aten, name).default._schema.returns[2:]
    state = torch.uint64 if "flash" in name else torch.int64  # of the random generator
    rest = [torch.empty(0, dtype=state) if str(x.type) == "Tensor" else 0 for x in others]
    return output.to(given["query"].dtype), _saved(name, given, logsumexp), *rest


@imitates(
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward _flash_attention_backward "
    "_scaled_dot_product_fused_attention_overrideable_backward _efficient_attention_backward "
    "_cudnn_attention_backward"
)
def _attention_backward(name, **given):
    upstream = given.get("grad_out", given.get("grad_out_")), given.get("grad_logsumexp")
    found = gradients(lambda *x: _forward(name, given, *x), _tensors(given), upstream)
    mask = given.get("grad_input_mask", [True, True, True, given.get("bias_requires_grad")])
    return masked(found, mask)[: len(getattr(aten, name).default._schema.returns)]
