"""Training in eval mode, or evaluating with dropout or batch statistics on."""

import torch
import torch.nn.functional as F
from torch import nn

from mistakes import data
from mistakes.catalogue import SEVERAL_STEPS, Program, mistake
from mistakes.networks import (
    GPT,
    WIDTH,
    Attention,
    classification,
    cnn,
    language_modelling,
    llama,
    mlp,
    with_lora,
)

KIND = "wrong_mode"


def validation(model, loss, enter_eval=True, leave_eval=True):
    def validate():
        if enter_eval:
            model.eval()
        with torch.no_grad():
            value = loss(data.HELD_OUT).item()
        if leave_eval:
            model.train()
        return value

    return validate


@mistake(KIND)
def dropout_model_trains_in_eval_mode(wrong):
    """A model with dropout is trained in eval mode."""
    model = GPT(dropout=0.1).train(not wrong)
    return Program(model, language_modelling(model))


@mistake(KIND)
def batch_norm_model_trains_in_eval_mode(wrong):
    """A new model with batch norm is trained in eval mode, so it normalizes nothing."""
    model = cnn(batch_norm=True).train(not wrong)
    return Program(model, classification(model, data.images))


@mistake(KIND, needs=("transformers", "peft"))
def lora_trains_in_eval_mode(wrong):
    """A model that was sampled from stays in eval mode, so LoRA's dropout is off."""
    model = with_lora(llama(), dropout=0.1).eval()
    if not wrong:
        model.train()

    def loss(number):
        ids = data.tokens(number)
        return model(input_ids=ids, labels=ids).loss

    return Program(model, loss)


@mistake(KIND, SEVERAL_STEPS)
def eval_mode_outlasts_validation(wrong):
    """Nothing calls train() after the first validation."""
    model = mlp(dropout=0.3)
    loss = classification(model)
    return Program(model, loss, validate=validation(model, loss, leave_eval=not wrong))


@mistake(KIND)
def functional_dropout_ignores_the_mode(wrong):
    """F.dropout lacks training=self.training, so it also drops in evaluation."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(data.FEATURES, WIDTH), nn.Linear(WIDTH, data.CLASSES)

        def forward(self, x):
            x = F.relu(self.fc1(x))
            x = F.dropout(x, 0.3) if wrong else F.dropout(x, 0.3, training=self.training)
            return self.fc2(x)

    model = Net()
    loss = classification(model)
    return Program(model, loss, validate=validation(model, loss))


@mistake(KIND)
def attention_dropout_ignores_the_mode(wrong):
    """scaled_dot_product_attention gets its dropout_p in evaluation too."""

    class DroppingAttention(Attention):
        def attend(self, q, k, v, mask):
            rate = 0.1 if wrong or self.training else 0.0
            return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)

    model = GPT(DroppingAttention)
    loss = language_modelling(model)
    return Program(model, loss, validate=validation(model, loss))


@mistake(KIND, SEVERAL_STEPS)
def validation_moves_batch_norm(wrong):
    """Validation runs in train mode, so held-out data enters batch norm's statistics."""
    model = cnn(batch_norm=True)
    loss = classification(model, data.images)
    return Program(model, loss, validate=validation(model, loss, enter_eval=not wrong))


# To a Monitor, which traces nothing, this looks the same as sampling for reinforcement learning.
@mistake(KIND, ("run",))
def validation_with_dropout_on(wrong):
    """Validation runs in train mode, so dropout inflates its loss."""
    model = GPT(dropout=0.2)
    loss = language_modelling(model)
    return Program(model, loss, validate=validation(model, loss, enter_eval=not wrong))
