"""A loss is given the wrong kind of values, or shapes that broadcast by accident."""

import torch
import torch.nn.functional as F
from torch import nn

import suregrad
from mistakes import data
from mistakes.catalogue import Program, mistake
from mistakes.networks import GPT, classification, cnn, mlp

KIND = "bad_loss_input"


@mistake(KIND)
def softmax_before_cross_entropy(wrong):
    """A classifier ends in a softmax, and cross_entropy applies another."""
    model = cnn()
    if wrong:
        model.append(nn.Softmax(dim=1))
    return Program(model, classification(model, data.images))


@mistake(KIND)
def probabilities_in_the_fused_loss(wrong):
    """A language model's probabilities are flattened and given to suregrad.cross_entropy."""
    model = GPT()

    def loss(number):
        ids = data.tokens(number)
        output = model(ids[:, :-1])
        if wrong:
            output = output.softmax(-1)
        return suregrad.cross_entropy(output.flatten(0, 1), ids[:, 1:].flatten())

    return Program(model, loss)


@mistake(KIND)
def logits_in_nll_loss(wrong):
    """NLLLoss gets raw logits, so the loss has no lower bound."""
    model, criterion = mlp(), nn.NLLLoss()
    if not wrong:
        model.append(nn.LogSoftmax(dim=1))

    def loss(number):
        features, classes = data.table(number)
        return criterion(model(features), classes)

    return Program(model, loss)


@mistake(KIND)
def probabilities_in_kl_div(wrong):
    """kl_div gets the student's probabilities, where it expects their logarithms."""
    student, teacher = mlp(), mlp().requires_grad_(False).eval()

    def loss(number):
        features, _ = data.table(number)
        logits = student(features)
        predicted = logits.softmax(-1) if wrong else logits.log_softmax(-1)
        return F.kl_div(predicted, teacher(features).softmax(-1), reduction="batchmean")

    return Program(student, loss)


@mistake(KIND)
def sigmoid_before_bce_with_logits(wrong):
    """A binary classifier ends in a sigmoid, and BCEWithLogitsLoss applies another."""
    model, criterion = mlp(outputs=1), nn.BCEWithLogitsLoss()
    if wrong:
        model.append(nn.Sigmoid())

    def loss(number):
        features, target = data.regression(number)
        return criterion(model(features).squeeze(1), (target > 0).float())

    return Program(model, loss)


@mistake(KIND)
def sigmoid_kept_for_autocast(wrong):
    """A segmenter moved to the loss with logits for autocast's sake, and kept its sigmoid."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1))

    def loss(number):
        pixels, _ = data.images(number)
        foreground = (pixels[:, :1] > 0).float()
        with torch.autocast("cpu", torch.bfloat16):
            output = torch.sigmoid(model(pixels)) if wrong else model(pixels)
        return F.binary_cross_entropy_with_logits(output.float(), foreground)

    return Program(model, loss)


@mistake(KIND)
def mse_of_column_against_row(wrong):
    """mse_loss compares [N, 1] with [N], so every prediction meets every target."""
    model = mlp(outputs=1)

    def loss(number):
        features, target = data.regression(number)
        predicted = model(features)
        return F.mse_loss(predicted if wrong else predicted.squeeze(1), target)

    return Program(model, loss)


@mistake(KIND)
def hand_written_error_broadcasts(wrong):
    """The same broadcast in a hand-written squared error, where torch gives no warning."""
    model = mlp(outputs=1)

    def loss(number):
        features, target = data.regression(number)
        return ((model(features) - (target if wrong else target[:, None])) ** 2).mean()

    return Program(model, loss)


@mistake(KIND)
def q_values_broadcast_against_targets(wrong):
    """Gathered Q-values keep their last axis, and meet targets of [N] in a Huber loss."""
    model = mlp()

    def loss(number):
        states, actions = data.table(number)
        _, returns = data.regression(number)
        chosen = model(states).gather(1, actions[:, None])
        return F.smooth_l1_loss(chosen, returns if wrong else returns.unsqueeze(1))

    return Program(model, loss)


@mistake(KIND)
def rewards_broadcast_into_the_target(wrong):
    """A row of rewards plus a column of next values makes a square target for the Huber loss."""
    model = mlp()

    def loss(number):
        states, actions = data.table(number)
        following, rewards = data.regression(number + 1)
        with torch.no_grad():
            best = model(following).amax(1, keepdim=True)
        target = (rewards if wrong else rewards[:, None]) + 0.9 * best
        return F.smooth_l1_loss(model(states).gather(1, actions[:, None]), target)

    return Program(model, loss)


@mistake(KIND)
def log_softmax_over_the_batch(wrong):
    """The log-softmax before nll_loss normalises the samples, and not the classes."""
    model = mlp()

    def loss(number):
        features, classes = data.table(number)
        return F.nll_loss(model(features).log_softmax(0 if wrong else 1), classes)

    return Program(model, loss)


@mistake(KIND)
def logits_in_ctc_loss(wrong):
    """ctc_loss is given logits, where it needs log-probabilities."""
    model = mlp()

    def loss(number):
        features, classes = data.table(number, batch=24)
        logits, labels = model(features).view(8, 3, -1), classes[:6].view(3, 2).clamp(min=1)
        return F.ctc_loss(logits if wrong else logits.log_softmax(-1), labels, [8] * 3, [2] * 3)

    return Program(model, loss)
