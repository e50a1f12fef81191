"""Sound ways to accumulate, scale, freeze and switch modes."""

import torch
import torch.nn.functional as F
from torch import nn

import suregrad
from mistakes import data
from mistakes.catalogue import Program, adamw, healthy
from mistakes.data import IGNORE
from mistakes.modes import validation
from mistakes.networks import GPT, classification, cnn, language_modelling, mlp


@healthy()
def batch_norm():
    """Batch norm mixes samples, and validation runs in eval mode between the steps."""
    model = cnn(batch_norm=True)
    loss = classification(model, data.images)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    return Program(model, loss, optimizers=[optimizer], validate=validation(model, loss))


@healthy()
def frozen_batch_norm():
    """Fine-tuning keeps batch norm in eval mode, with its earlier statistics."""
    model = cnn(batch_norm=True)
    with torch.no_grad():
        model(data.images(data.HELD_OUT, batch=64)[0])
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    return Program(model, classification(model, data.images))


@healthy()
def linear_probe():
    """Only the head is trained, on a backbone that is frozen and in eval mode."""
    backbone = cnn(outputs=16, batch_norm=True).requires_grad_(False)
    model = nn.Sequential(backbone.eval(), nn.Linear(16, data.CLASSES))
    return Program(model, classification(model, data.images))


@healthy()
def model_scales_its_own_pixels():
    """Pixels of 0 to 255 enter the model, which normalizes them first."""

    class Normalize(nn.Module):
        def forward(self, pixels):
            return (pixels.float() - 127.5) / 74

    model = nn.Sequential(Normalize(), cnn())
    return Program(model, classification(model, data.raw_images))


@healthy()
def mixup():
    """Each input is a blend of two samples, and is scored against both labels."""
    model = cnn()

    def loss(number):
        pixels, classes = data.images(number)
        share, other = torch.rand(()).item(), torch.randperm(len(pixels))
        logits = model(share * pixels + (1 - share) * pixels[other])
        own, borrowed = F.cross_entropy(logits, classes), F.cross_entropy(logits, classes[other])
        return share * own + (1 - share) * borrowed

    return Program(model, loss)


@healthy()
def log_softmax_before_cross_entropy():
    """A second log_softmax changes nothing."""
    model = mlp().append(nn.LogSoftmax(dim=1))
    return Program(model, classification(model))


@healthy()
def token_weighted_accumulation():
    """Micro-batches of unequal length share one divisor."""
    model = GPT()
    optimizer = adamw(model)

    def step(number):
        shapes = enumerate([(4,), (24, 18), (9, 12)])
        batches = [data.padded(3 * number + micro, lengths) for micro, lengths in shapes]
        divisor = sum(mask[:, 1:].sum() for _, mask in batches)
        for ids, mask in batches:
            labels = ids.masked_fill(mask == 0, IGNORE)
            suregrad.linear_cross_entropy(
                model.hidden(ids), model.head.weight, labels, shift=1, divisor=divisor
            ).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def gradients_divided_after_accumulation():
    """Summed losses are accumulated, and the gradients divided by the count at the end."""
    model = mlp()
    optimizer = adamw(model)

    def step(number):
        optimizer.zero_grad(set_to_none=False)
        sizes = (16, 5)
        for micro, size in enumerate(sizes):
            features, classes = data.table(2 * number + micro, size)
            F.cross_entropy(model(features), classes, reduction="sum").backward()
        for parameter in model.parameters():
            parameter.grad /= sum(sizes)
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def grad_scaler_with_clipping():
    """Autocast, a GradScaler, accumulation, clipping after unscaling, and a warm-up."""
    model = GPT(dropout=0.1)
    loss, optimizer, scaler = language_modelling(model), adamw(model), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 4))

    def step(number):
        for micro in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                share = loss(2 * number + micro) / 2
            scaler.scale(share).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def adversarial_training():
    """A first backward finds the attack, and its gradients of the weights are thrown away."""
    model = mlp()
    optimizer = adamw(model)

    def step(number):
        features, classes = data.table(number)
        F.cross_entropy(model(features.requires_grad_()), classes).backward()
        attack = (features + 0.1 * features.grad.sign()).detach()
        optimizer.zero_grad()
        F.cross_entropy(model(attack), classes).backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def metrics_read_as_numbers():
    """The step logs its loss, accuracy and weight norm with .item() and NumPy."""
    model, log = mlp(), []

    def loss(number):
        features, classes = data.table(number)
        logits = model(features)
        value = F.cross_entropy(logits, classes)
        accuracy = (logits.detach().numpy().argmax(1) == classes.numpy()).mean()
        log.append((value.item(), accuracy, sum(x.norm().item() for x in model.parameters())))
        return value

    return Program(model, loss)


@healthy()
def quantile_regression():
    """Each predicted quantile meets each target of its own sample, in a Huber loss."""
    model = mlp()

    def loss(number):
        features, _ = data.table(number)
        pairs = model(features)[:, :, None], features[:, None, : data.CLASSES]
        return F.huber_loss(*pairs, reduction="none").mean()

    return Program(model, loss)


@healthy(routes=("diagnose", "run"))
def backward_pass_only_for_a_log():
    """The gradient of a held-out loss is measured, and zeroed before the real one."""
    model = mlp()
    loss, optimizer, norms = classification(model), adamw(model), []

    def step(number):
        optimizer.zero_grad()
        loss(data.HELD_OUT).backward()
        norms.append(sum(x.grad.norm().item() for x in model.parameters()))
        optimizer.zero_grad()
        loss(number).backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def head_that_looks_ahead_on_a_frozen_model():
    """Only a new head learns, to predict the token after the next."""
    model = GPT().requires_grad_(False)
    model.head = nn.Linear(model.head.in_features, data.VOCAB)

    def loss(number):
        ids = data.tokens(number)
        return F.cross_entropy(model(ids)[:, :-2].mT, ids[:, 2:])

    return Program(model, loss)
