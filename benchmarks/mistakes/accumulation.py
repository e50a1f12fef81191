"""Gradients are zeroed, summed, scaled or clipped at the wrong moment or with the wrong weights."""

import torch
from torch import nn

from mistakes import data
from mistakes.catalogue import SEVERAL_STEPS, Program, adamw, mistake
from mistakes.data import IGNORE, PAD
from mistakes.networks import (
    GPT,
    RecurrentLM,
    classification,
    cnn,
    language_modelling,
    llama,
    mlp,
    token_loss,
    with_lora,
)

KIND = "bad_accumulation"


@mistake(KIND, SEVERAL_STEPS)
def gradients_never_zeroed(wrong):
    """zero_grad is never called."""
    model = mlp()
    loss, optimizer = classification(model), torch.optim.SGD(model.parameters(), lr=0.05)

    def step(number):
        if not wrong:
            optimizer.zero_grad()
        loss(number).backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND, SEVERAL_STEPS)
def second_optimizer_never_zeroed(wrong):
    """Matrices and vectors have an optimizer each, and only the first is zeroed."""
    model = GPT()
    loss = language_modelling(model)
    matrices = torch.optim.AdamW([x for x in model.parameters() if x.ndim > 1], lr=1e-3)
    vectors = torch.optim.SGD([x for x in model.parameters() if x.ndim == 1], lr=0.05)

    def step(number):
        loss(number).backward()
        matrices.step()
        vectors.step()
        (matrices if wrong else model).zero_grad()

    return Program(model, step=step, optimizers=[matrices, vectors])


@mistake(KIND, SEVERAL_STEPS)
def zeroed_inside_accumulation(wrong):
    """zero_grad runs before every micro-batch, so only the last one counts."""
    model = GPT()
    loss, optimizer = language_modelling(model), adamw(model)

    def step(number):
        for micro in range(3):
            if wrong or micro == 0:
                optimizer.zero_grad()
            (loss(3 * number + micro) / 3).backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND, SEVERAL_STEPS)
def zeroed_in_place_between_forward_and_backward(wrong):
    """Each micro-batch zeroes the gradients in place, just before its backward."""
    model = cnn()
    loss, optimizer = classification(model, data.images), adamw(model)

    def step(number):
        for micro in range(2):
            share = loss(2 * number + micro) / 2
            if wrong or micro == 0:
                model.zero_grad(set_to_none=False)
            share.backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND)
def mean_of_unequal_means(wrong):
    """Micro-batches of 3 and 40 live tokens each contribute their own mean."""
    model = GPT()
    optimizer = adamw(model)

    def step(number):
        batches = [data.padded(2 * number, (4,))[0], data.padded(2 * number + 1, (24, 18))[0]]
        live = sum((ids[:, 1:] != PAD).sum() for ids in batches)
        optimizer.zero_grad()
        for ids in batches:
            logits, labels = model(ids[:, :-1]), ids[:, 1:]
            if wrong:
                loss = token_loss(logits, labels, ignore_index=PAD) / len(batches)
            else:
                loss = token_loss(logits, labels, ignore_index=PAD, reduction="sum") / live
            loss.backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND, needs=("transformers", "peft"))
def answers_of_unequal_length_weigh_alike(wrong):
    """LoRA accumulates the model's own mean over micro-batches with short and long answers."""
    model = with_lora(llama())
    optimizer, answers = adamw(model), (2, 18, 7)

    def step(number):
        for micro, answer in enumerate(answers):
            ids = data.tokens(3 * number + micro, batch=2, length=24)
            labels = ids.clone()
            labels[:, :-answer] = IGNORE
            share = 1 / len(answers) if wrong else answer / sum(answers)
            (model(input_ids=ids, labels=labels).loss * share).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Program(model, step=step, optimizers=[optimizer])


def _scaled(model, loss, clip, unscale_first):
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu")

    def step(number):
        optimizer.zero_grad()
        scaler.scale(loss(number)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        clip(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND)
def norm_clipped_before_unscaling(wrong):
    """The norm of the scaled gradients is clipped, which leaves 1/65,536 of them."""
    model = GPT()
    return _scaled(model, language_modelling(model), nn.utils.clip_grad_norm_, not wrong)


@mistake(KIND)
def values_clipped_before_unscaling(wrong):
    """The scaled gradients are clipped by value, which leaves only their signs."""
    model = mlp()
    return _scaled(model, classification(model), nn.utils.clip_grad_value_, not wrong)


@mistake(KIND)
def clipped_after_each_micro_batch(wrong):
    """The running sum is clipped after each micro-batch, so the early ones count for less."""
    model = RecurrentLM(nn.GRU)
    loss, optimizer = language_modelling(model), adamw(model)

    def step(number):
        optimizer.zero_grad()
        for micro in range(3):
            (loss(3 * number + micro) / 3).backward()
            if wrong or micro == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND)
def backward_after_the_accumulation_loop(wrong):
    """backward() is indented one level too little, so only the last micro-batch reaches it."""
    model = mlp()
    loss, optimizer = classification(model), adamw(model)

    def step(number):
        optimizer.zero_grad()
        for part in range(3):
            share = loss(3 * number + part) / 3
            if part == 2 or not wrong:
                share.backward()
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@mistake(KIND)
def clipping_before_backward(wrong):
    """The gradients are clipped before there are any."""
    model = mlp()
    loss, optimizer = classification(model), torch.optim.SGD(model.parameters(), lr=0.1)

    def step(number):
        optimizer.zero_grad()
        value = loss(number)
        if wrong:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        value.backward()
        if not wrong:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])
