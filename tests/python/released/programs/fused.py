"""`fuse`: what stays deferred under strict=True, what builds the logits, and `unfuse`."""

import copy

import torch
from fixed import filled, labels, raised, values, with_gradients
from torch import nn
from torch.nn import functional as F

import suregrad

model = filled(nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)))
tokens, target = labels(0, 11, 2, 5), labels(1, 11, 2, 5)
suregrad.fuse(model, head=model[1], strict=True, memory_budget=1 << 22, backend="auto")

LOSSES = {
    "flat": lambda z: F.cross_entropy(z.float().view(-1, 11), target.view(-1)),
    "shifted": lambda z: nn.CrossEntropyLoss()(z[:, :-1].transpose(1, 2), target[:, 1:]),
    "masked": lambda z: suregrad.cross_entropy(z[target > 3], target[target > 3], z_loss=0.1),
    "capped": lambda z: F.cross_entropy((torch.tanh(z / 2) * 2).flatten(0, 1), target.flatten()),
    "biased": lambda z: (z + values(2, 11))[..., :9].logsumexp(-1),
    "gathered": lambda z: z.log_softmax(-1).gather(-1, target[..., None]),
    "nll": lambda z: F.nll_loss(z.log_softmax(-1).permute(0, 2, 1), target, reduction="none"),
}
results = {
    name: with_gradients(loss(model(tokens)), *model.parameters()) for name, loss in LOSSES.items()
}
results["argmax"] = model(tokens).argmax(-1)
with torch.no_grad():
    results["read without gradients"] = model(tokens).tolist()
results["a copy"] = LOSSES["flat"](copy.deepcopy(model)(tokens)).detach()
results["state_dict"] = list(model.state_dict())
results["errors"] = {
    "built, strictly": raised(lambda: model(tokens).cumsum(1)),
    "built": raised(lambda: suregrad.fuse(model, head="1")(tokens).cumsum(1)),
    "no linear head": raised(suregrad.fuse, nn.Sequential(nn.Tanh()), head="0"),
    "option": raised(suregrad.fuse, model, head="1", colour="red"),
}
results["unfused"] = [suregrad.unfuse(model) is model, type(model(tokens)) is torch.Tensor]
