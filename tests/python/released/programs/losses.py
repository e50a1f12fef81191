"""The loss functions and modules: defaults, every option, positional order and errors."""

import torch
from fixed import filled, keys, labels, raised, values, with_gradients
from torch import nn
from torch.nn import functional as F

import suregrad

hidden, head = values(0, 2, 5, 6).requires_grad_(), filled(nn.Linear(6, 11))
weight, bias, target = head.weight, head.bias, labels(1, 11, 2, 5)
classes, tokens = values(2, 11) + 1.5, values(3, 2, 5) + 1.5
padded = target.masked_fill(values(4, 2, 5) < -0.4, -100)
logits = (3 * values(5, 2, 11, 5)).requires_grad_()
loss, results = suregrad.linear_cross_entropy, {}

OPTIONS = {
    "defaults": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "classes": {"weight": classes, "label_smoothing": 0.1},
    "ignore_index": {"ignore_index": int(target[0, 0])},
    "tokens": {"token_weight": tokens, "z_loss": 0.01, "weight": classes},
    "negative tokens": {"token_weight": tokens - 1.5, "divisor": torch.tensor(7.0)},
    "divisor": {"divisor": 3},
    "scale and cap": {"logit_scale": 0.5, "softcap": 2.0},
    "no cap": {"softcap": 0},
    "portable": {"backend": "portable"},
    "reference": {"backend": "reference"},
}
for name, options in OPTIONS.items():
    given = target if name == "ignore_index" else padded
    found = loss(hidden, weight, given, linear_bias=bias, shift=1, **options)
    results[f"linear, {name}"] = with_gradients(found, hidden, weight, bias)
    found = suregrad.cross_entropy(logits, given, **options)
    results[f"logits, {name}"] = with_gradients(found, logits)

found = loss(input=hidden, linear_weight=weight, target=target.byte(), memory_budget=1 << 22)
results["by keyword"] = with_gradients(found, hidden)
results["by position"] = with_gradients(suregrad.cross_entropy(logits, padded, classes), logits)
results["one token"] = with_gradients(loss(hidden[0, 0], weight, target[0, 0]), hidden)
results["one row"] = with_gradients(suregrad.cross_entropy(logits[0, :, 0], target[0, 0]), logits)
results["float64"] = with_gradients(loss(hidden.double(), weight.double(), padded), hidden)
results["bfloat16"] = loss(hidden.bfloat16(), weight.bfloat16(), padded).detach()
with torch.autocast("cpu", torch.bfloat16):
    results["autocast"] = loss(hidden, weight, padded).detach()

stats = suregrad.token_stats(hidden, weight, padded, linear_bias=bias, shift=1, softcap=3.0)
logprob, entropy, logsumexp, argmax = stats
results["token_stats"] = [argmax, *with_gradients([logprob, entropy, logsumexp], hidden, weight)]
results["TokenStats"] = [isinstance(stats, suregrad.TokenStats), *stats._fields]
results["global_divisor"] = suregrad.global_divisor(
    [padded, target], token_weights=[tokens, tokens], weight=classes, shift=1, averaged=False
).clone()

criterion = suregrad.CrossEntropyLoss(classes, reduction="sum")
criterion.reduction, criterion.label_smoothing = "mean", 0.2
results["changed options"] = with_gradients(criterion(logits, padded, divisor=4), logits)
for name, module in {"plain": head, "deep": nn.Sequential(nn.Tanh(), head)}.items():
    criterion = suregrad.LinearCrossEntropyLoss(module, shift=1, weight=classes)
    found = criterion(hidden, padded, token_weight=tokens)
    results[f"{name} head"] = with_gradients(found, hidden, weight, bias)
    results[f"{name} head's state"] = list(criterion.state_dict())


def summed(output, target):
    return F.cross_entropy(output, target, reduction="sum")


criterion = suregrad.ChunkedLoss(head, summed, num_chunks=3)
results["chunked"] = with_gradients(criterion(hidden, padded, divisor=9), hidden, weight, bias)
criterion = suregrad.ChunkedLoss(lambda x: (head(x), x), lambda pair, y: summed(pair[0], y))
results["chunked, with a function for a head"] = criterion(hidden.detach(), padded).detach()

results["errors"] = {
    "label": raised(loss, hidden, weight, target + 11),
    "shape": raised(loss, hidden, weight.T, target),
    "dtype": raised(loss, hidden.half(), weight, target),
    "reduction": raised(loss, hidden, weight, target, reduction="all"),
    "budget": raised(loss, hidden, weight, target, memory_budget=1),
    "backend": raised(loss, hidden, weight, target, backend="other"),
    "negative tokens": raised(loss, hidden, weight, target, token_weight=-tokens),
    "trained weight": raised(loss, hidden, weight, target, weight=bias),
    "trained scale": raised(loss, hidden, weight, target, logit_scale=bias[0]),
    "meta": raised(loss, hidden.to("meta"), weight.to("meta"), target.to("meta")),
    "no labels": raised(loss, hidden, weight, torch.full_like(target, -100)),
    "option": raised(suregrad.CrossEntropyLoss, shift=1),
    "mean of chunks": raised(suregrad.ChunkedLoss, head, nn.MSELoss()),
    "no gpu LSTM": raised(suregrad.LSTM, 1, 1, backend="gpu"),
}
results["backend_info"] = keys(suregrad.backend_info())
