"""A small language model, ways to shard it, and its training beside one process in float64."""

import copy

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

import suregrad
from fusing import assert_same_gradients

VOCAB, WIDTH = 211, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Borrower(nn.Module):
    """A tied head that owns nothing."""

    def __init__(self, embed):
        super().__init__()
        self.lender = [embed]

    def forward(self, x):
        return F.linear(x, self.lender[0].weight)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, VOCAB).requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, VOCAB, bias=False)

    def forward(self, x):
        return self.base(x) + 0.5 * self.b(self.a(x))


class Model(nn.Module):
    def __init__(self, head="untied"):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.output = {"borrowed": lambda: Borrower(self.embed), "lora": Adapted}.get(
            head, lambda: nn.Linear(WIDTH, VOCAB, bias=head == "untied")
        )()
        if head == "shared":
            self.output.weight = self.embed.weight

    def forward(self, tokens, finish=None):
        """`finish` takes the last hidden states. Without it they are returned."""
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        return x if finish is None else finish(x)


def shard(model, plan, root=True, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    options.setdefault("mesh", None)
    options["mesh"] = options["mesh"] or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in plan:
        modules = [model.get_submodule(x) for x in ([unit] if isinstance(unit, str) else unit)]
        fully_shard(modules if modules[1:] else modules[0], **options)
    return fully_shard(model, **options) if root else model


def batch(seed, rows=4):
    """The rows have unequal numbers of live tokens, and the last two have none on odd seeds."""
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCAB, (2, rows, 8), generator=generator)
    labels[torch.arange(8) < torch.arange(rows)[:, None] * 2 % 7] = -100
    if seed % 2:
        labels[-2:] = -100
    return tokens, labels


def own_rows(*tensors):
    return [x.chunk(dist.get_world_size())[dist.get_rank()] for x in tensors]


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor if tensor is None else tensor.detach().clone()


def check_training(
    model, exact, loss_of, split=own_rows, micro_batches=1, tolerance=1e-5, **options
):
    """Every gradient of three steps, and the weights after them, against one process.

    `loss_of(tokens, labels, divisor)` gets what `split` gives this rank.
    """
    exact, between = copy.deepcopy(exact).double(), options.pop("between", lambda: None)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1, momentum=0.5) for x in (model, exact)]
    pairs = list(zip(model.parameters(), exact.parameters(), strict=True))
    for step in range(3):
        batches = [batch(step + 3 * part) for part in range(micro_batches)]
        parts = [split(*each) for each in batches]
        divisor = suregrad.global_divisor([labels for _, labels in parts], **options)
        for number, part in enumerate(parts):
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(number == micro_batches - 1)
            loss_of(*part, divisor).backward()
        tokens, labels = map(torch.cat, zip(*batches, strict=True))
        F.cross_entropy(exact(tokens, exact.output).mT, labels).backward()
        assert_same_gradients(
            [whole(x.grad) for x, _ in pairs], [x.grad for _, x in pairs], tolerance
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        between()
    assert_same_gradients([whole(x) for x, _ in pairs], [x.detach() for _, x in pairs], tolerance)
