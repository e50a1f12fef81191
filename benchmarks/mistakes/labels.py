"""Labels are misaligned with the inputs, or the wrong ones are scored."""

import torch
import torch.nn.functional as F

import suregrad
from mistakes import data
from mistakes.catalogue import Program, mistake
from mistakes.data import EOS, IGNORE, PAD
from mistakes.networks import GPT, RecurrentLM, Translator, llama, token_loss, with_lora

KIND = "bad_labels"


@mistake(KIND, needs=("transformers",))
def collator_and_model_both_shift(wrong):
    """The collator shifts the labels, and a transformers model shifts them again."""
    model = llama()

    def loss(number):
        ids = data.tokens(number)
        inputs, labels = (ids[:, :-1], ids[:, 1:]) if wrong else (ids, ids)
        return model(input_ids=inputs, labels=labels.contiguous()).loss

    return Program(model, loss)


@mistake(KIND)
def shifted_labels_in_a_shifting_loss(wrong):
    """Labels that are already shifted go to linear_cross_entropy with shift=1."""
    model = GPT()

    def loss(number):
        ids = data.tokens(number)
        hidden, labels = model.hidden(ids[:, :-1]), ids[:, 1:]
        return suregrad.linear_cross_entropy(hidden, model.head.weight, labels, shift=int(wrong))

    return Program(model, loss)


@mistake(KIND)
def next_token_loss_without_shift(wrong):
    """Each position is scored against its own input."""
    model = GPT()

    def loss(number):
        ids = data.tokens(number)
        logits = model(ids)
        return token_loss(logits, ids) if wrong else token_loss(logits[:, :-1], ids[:, 1:])

    return Program(model, loss)


@mistake(KIND)
def labels_rolled_the_wrong_way(wrong):
    """An LSTM is trained to predict the previous token."""
    model = RecurrentLM()

    def loss(number):
        ids = data.tokens(number)
        labels = ids.roll(1 if wrong else -1, dims=1)
        labels[:, -1] = IGNORE
        return F.cross_entropy(model(ids).transpose(1, 2), labels)

    return Program(model, loss)


@mistake(KIND)
def decoder_is_given_its_labels(wrong):
    """An encoder-decoder's teacher forcing does not shift the target."""
    model = Translator()

    def loss(number):
        source, (target, _) = data.tokens(number + 500, length=10), data.padded(number)
        given = target[:, 1:] if wrong else target[:, :-1]
        return token_loss(model(source, given), target[:, 1:], ignore_index=PAD)

    return Program(model, loss)


@mistake(KIND)
def padding_is_scored(wrong):
    """The loss has no ignore_index for the pad id."""
    model = GPT()

    def loss(number):
        ids, _ = data.padded(number)
        return token_loss(model(ids[:, :-1]), ids[:, 1:], ignore_index=IGNORE if wrong else PAD)

    return Program(model, loss)


@mistake(KIND, needs=("transformers",))
def fused_llama_scores_padding(wrong):
    """The labels are a plain copy of the padded ids, on a fused model."""
    model = llama()
    suregrad.fuse(model)

    def loss(number):
        ids, mask = data.padded(number)
        labels = ids.clone() if wrong else ids.masked_fill(mask == 0, IGNORE)
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    return Program(model, loss)


@mistake(KIND, needs=("transformers", "peft"))
def end_token_masked_as_padding(wrong):
    """The pad id is the end id and labels are masked by value, so LoRA never learns to stop."""
    model = with_lora(llama(pad_token_id=None))

    def loss(number):
        ids, mask = data.padded(number, pad=EOS)
        labels = torch.where(ids == EOS if wrong else mask == 0, IGNORE, ids)
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    return Program(model, loss)


@mistake(KIND)
def end_token_is_the_ignore_index(wrong):
    """Rows are padded with the end id, which is then the loss's ignore_index."""
    model = GPT()
    pad = EOS if wrong else PAD

    def loss(number):
        ids, _ = data.padded(number, pad=pad)
        return token_loss(model(ids[:, :-1]), ids[:, 1:], ignore_index=pad)

    return Program(model, loss)
