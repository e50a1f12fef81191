"""Small data sets. The same batch number always gives the same batch."""

import torch

PAD, BOS, EOS, MASK = 0, 1, 2, 3
FIRST_WORD, VOCAB = 4, 96
FEATURES, CLASSES = 12, 5
IGNORE = -100
HELD_OUT = 1000  # the number of a batch that training never reaches


def generator(number):
    return torch.Generator().manual_seed(1234 + number)


def tokens(number, batch=4, length=16):
    """Ids [batch, length], some words more common than others."""
    frequency = 1 / torch.arange(5.0, 5 + VOCAB - FIRST_WORD)
    drawn = torch.multinomial(frequency, batch * length, True, generator=generator(number))
    return FIRST_WORD + drawn.view(batch, length)


def padded(number, lengths=(16, 11, 7, 9), pad=PAD):
    """Sentences from BOS to EOS, padded on the right, and their attention mask."""
    ids = tokens(number, len(lengths), max(lengths))
    ids[:, 0] = BOS
    mask = torch.ones_like(ids)
    for row, length in enumerate(lengths):
        ids[row, length - 1] = EOS
        ids[row, length:] = pad
        mask[row, length:] = 0
    return ids, mask


def packed(number, rows=((6, 10, 8), (9, 7, 8))):
    """Documents packed into rows: ids, restarting positions, labels and a block-causal mask."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = tokens(number, *positions.shape)
    ids[positions == 0] = BOS
    ids[positions.roll(-1, 1) == 0] = EOS
    document = (positions == 0).cumsum(1)
    may_attend = (document[:, :, None] == document[:, None, :]).tril()
    return ids, positions, ids.masked_fill(positions == 0, IGNORE), may_attend[:, None]


def table(number, batch=16):
    """Features [batch, FEATURES] and a class for each row."""
    features = torch.randn(batch, FEATURES, generator=generator(number))
    return features, features[:, :CLASSES].argmax(1)


def regression(number, batch=16):
    """Features [batch, FEATURES] and a target [batch]."""
    features, _ = table(number, batch)
    return features, features[:, 0] - 0.5 * features[:, 1] * features[:, 2]


def raw_images(number, batch=8):
    """uint8 images [batch, 3, 8, 8] and their classes."""
    random = generator(number)
    pixels = torch.randint(256, (batch, 3, 8, 8), generator=random, dtype=torch.uint8)
    return pixels, torch.randint(CLASSES, (batch,), generator=random)


def images(number, batch=8):
    pixels, classes = raw_images(number, batch)
    return (pixels / 255 - 0.5) / 0.29, classes
