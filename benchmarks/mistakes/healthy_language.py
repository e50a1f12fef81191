"""Sound sequence models, many of which look ahead or align their labels in their own way."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import suregrad
from mistakes import data
from mistakes.catalogue import Program, healthy
from mistakes.data import IGNORE, MASK, PAD, VOCAB
from mistakes.networks import (
    GPT,
    WIDTH,
    Encoder,
    RecurrentLM,
    Translator,
    language_modelling,
    llama,
    masked_bert,
    mlp,
    next_token_loss,
    token_loss,
    with_lora,
)


def _masked(number):
    """BERT's recipe: of the chosen tokens, 80% are masked, 10% replaced and 10% left alone."""
    ids, mask = data.padded(number, lengths=(32, 24, 17, 28))
    choice, fate = torch.rand(2, *ids.shape, generator=data.generator(number + 500))
    chosen = (choice < 0.15) & (ids >= data.FIRST_WORD)
    inputs = torch.where(chosen & (fate > 0.9), data.tokens(number + 500, *ids.shape), ids)
    return inputs.masked_fill(chosen & (fate < 0.8), MASK), mask, ids.masked_fill(~chosen, IGNORE)


@healthy()
def masked_lm():
    """A bidirectional encoder whose labels are its unshifted inputs."""
    model = Encoder()

    def loss(number):
        inputs, mask, labels = _masked(number)
        return token_loss(model(inputs, padding=mask == 0), labels)

    return Program(model, loss)


@healthy(needs=("transformers",))
def masked_lm_with_bert():
    """The same with BERT, its dropout and its tied head."""
    model = masked_bert()

    def loss(number):
        inputs, mask, labels = _masked(number)
        return model(input_ids=inputs, attention_mask=mask, labels=labels).loss

    return Program(model, loss)


@healthy()
def encoder_decoder():
    """Translation with teacher forcing, label smoothing and one embedding for both sides."""
    model = Translator()

    def loss(number):
        source, (target, _) = data.tokens(number + 500), data.padded(number)
        logits = model(source, target[:, :-1])
        return token_loss(logits, target[:, 1:], ignore_index=PAD, label_smoothing=0.1)

    return Program(model, loss)


@healthy()
def denoising_encoder_decoder():
    """The encoder sees nearly all of the text that the decoder predicts."""
    model = Translator()

    def loss(number):
        text = data.tokens(number)
        hide = torch.rand(text.shape, generator=data.generator(number + 500)) < 0.2
        return token_loss(model(text.masked_fill(hide, MASK), text[:, :-1]), text[:, 1:])

    return Program(model, loss)


@healthy()
def prefix_lm():
    """The prompt attends in both directions, and only what follows it is scored."""
    model, prefix = GPT(), 6
    mask = torch.ones(16, 16, dtype=torch.bool).tril()
    mask[:, :prefix] = True

    def loss(number):
        ids = data.tokens(number)
        labels = ids.clone()
        labels[:, :prefix] = IGNORE
        return token_loss(model(ids, mask=mask)[:, :-1], labels[:, 1:])

    return Program(model, loss)


@healthy()
def multi_token_prediction():
    """Further heads predict the tokens two and three ahead."""
    trunk = GPT()
    further = nn.ModuleList(nn.Linear(WIDTH, VOCAB) for _ in range(2))

    def loss(number):
        ids = data.tokens(number)
        hidden, total = trunk.hidden(ids), 0
        for ahead, head in enumerate([trunk.head, *further], start=1):
            total = total + token_loss(head(hidden[:, :-ahead]), ids[:, ahead:]) / ahead
        return total

    return Program(nn.ModuleDict({"trunk": trunk, "further": further}), loss)


class CapacityMoE(nn.Module):
    """Top-1 routing. A token past its expert's capacity is dropped, whichever sample it is in."""

    def __init__(self, experts=4):
        super().__init__()
        self.router = nn.Linear(WIDTH, experts, bias=False)
        self.experts = nn.ModuleList(mlp(WIDTH, WIDTH) for _ in range(experts))

    def forward(self, x):
        flat = x.flatten(0, 1)
        probabilities = self.router(flat).softmax(-1)
        gate, choice = probabilities.max(-1)
        capacity, output = len(flat) // len(self.experts), torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            rows = (choice == index).nonzero().squeeze(1)[:capacity]
            output = output.index_add(0, rows, gate[rows, None] * expert(flat[rows]))
        load = F.one_hot(choice, len(self.experts)).float().mean(0)
        self.balance_loss = len(self.experts) * (load * probabilities.mean(0)).sum()
        return output.view_as(x)


@healthy()
def mixture_of_experts():
    """A causal model whose experts have a capacity, with a load-balancing loss."""
    model = GPT()
    model.blocks[0].mlp = experts = CapacityMoE()
    task = language_modelling(model)
    return Program(model, lambda number: task(number) + 0.01 * experts.balance_loss)


@healthy()
def sequence_first_lstm():
    """Ids, logits and labels are all [time, batch], with as many samples as positions."""
    model = RecurrentLM(batch_first=False)

    def loss(number):
        ids = data.tokens(number, batch=8, length=9).t().contiguous()
        return token_loss(model(ids[:-1]), ids[1:])

    return Program(model, loss)


@healthy()
def truncated_backpropagation():
    """An LSTM carries its detached state from each window of a long text into the next."""
    model, text, state = RecurrentLM(), data.tokens(0, length=1024), None

    def loss(number):
        nonlocal state
        ids = text[:, 12 * number : 12 * number + 13]
        output, last = model.rnn(model.embed(ids[:, :-1]), state)
        state = tuple(each.detach() for each in last)
        return token_loss(model.head(output), ids[:, 1:])

    return Program(model, loss)


@healthy()
def masked_per_token_loss():
    """Padding reaches cross_entropy as a label, and a mask removes its loss afterwards."""
    model = GPT()

    def loss(number):
        ids, mask = data.padded(number)
        each = token_loss(model(ids[:, :-1]), ids[:, 1:], reduction="none")
        live = mask[:, 1:].flatten()
        return (each * live).sum() / live.sum()

    return Program(model, loss)


@healthy()
def packed_documents_with_a_block_mask():
    """Packed documents that cannot see each other, scored by the fused loss."""
    model = GPT(layers=2)

    def loss(number):
        ids, positions, labels, may_attend = data.packed(number)
        hidden = model.hidden(ids, positions, may_attend)
        return suregrad.linear_cross_entropy(hidden, model.head.weight, labels, shift=1)

    return Program(model, loss)


@healthy()
def concatenated_documents():
    """GPT-2's recipe: documents are joined by end tokens, and positions and attention run on."""
    model = GPT()
    return Program(model, lambda number: next_token_loss(model, data.packed(number)[0]))


@healthy()
def checkpointing_with_dropout():
    """Checkpointed blocks with dropout, whose random state is restored."""

    class CheckpointedGPT(GPT):
        def run_block(self, block, x, mask):
            return checkpoint(block, x, mask, use_reentrant=False)

    model = CheckpointedGPT(dropout=0.1, layers=2)
    return Program(model, language_modelling(model))


@healthy()
def bitfit():
    """Only the biases are trained, all of them."""
    model = GPT(layers=2)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.endswith("bias")
    return Program(model, language_modelling(model))


@healthy()
def token_classification():
    """A tagger looks both ways, and one tag, the 0 for "outside", is most of its labels."""
    model = Encoder(data.CLASSES)

    def loss(number):
        ids, mask = data.padded(number)
        tags = torch.where(ids > 60, ids % data.CLASSES, 0).masked_fill(mask == 0, IGNORE)
        return token_loss(model(ids, padding=mask == 0), tags)

    return Program(model, loss)


@healthy(needs=("transformers", "peft"))
def fused_lora_on_answers_in_bfloat16():
    """LoRA on a fused bfloat16 Llama, with prompts and padding ignored."""
    model = with_lora(llama().bfloat16(), dropout=0.05)
    suregrad.fuse(model)

    def loss(number):
        ids, mask = data.padded(number)
        labels = ids.masked_fill(mask == 0, IGNORE)
        labels[:, :4] = IGNORE
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    return Program(model, loss)


@healthy(routes=("diagnose",))
def overfitting_one_batch():
    """The step closes over a single batch, as diagnose asks."""
    model, ids = GPT(), data.tokens(0)
    return Program(model, lambda number: next_token_loss(model, ids))
