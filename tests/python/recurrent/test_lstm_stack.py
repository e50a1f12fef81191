"""Several layers and two directions mean what they do in `torch.nn.LSTM`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import suregrad
from support import assert_close

LENGTHS = torch.tensor([6, 2, 4])


def pair(**options):
    stock = nn.LSTM(5, 7, batch_first=True, **options)
    ours = suregrad.LSTM(5, 7, batch_first=True, **options)
    ours.from_native_weights(*stock.parameters())
    return ours, stock.double()


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize(("num_layers", "bidirectional"), [(3, False), (1, True), (2, True)])
def test_values_and_gradients(num_layers, bidirectional, lengths):
    ours, stock = pair(num_layers=num_layers, bidirectional=bidirectional)
    cells = num_layers * (1 + bidirectional)
    given = [torch.randn(x, requires_grad=True) for x in ((3, 6, 5), (cells, 3, 7), (cells, 3, 7))]
    x, *state = exact = [each.detach().double().requires_grad_() for each in given]
    output, final = ours(given[0], given[1:], lengths)
    if lengths is None:
        expected, expected_final = stock(x, state)
    else:
        packed, expected_final = stock(rnn.pack_padded_sequence(x, lengths, True, False), state)
        expected = rnn.pad_packed_sequence(packed, True)[0]
        output = output * (torch.arange(6) < lengths[:, None])[..., None]
    for results in ((output, *final), (expected, *expected_final)):
        sum(
            (each * torch.arange(each.numel()).view(each.shape).sin()).sum() for each in results
        ).backward()
    for mine, right in zip((output, *final), (expected, *expected_final), strict=True):
        assert_close(mine, right, 1e-5)
    converted = copy.deepcopy(ours).double()
    converted.from_native_weights(
        *(y.grad * ("bias_hh" not in name) for name, y in stock.named_parameters())
    )
    wanted = [*(each.grad for each in exact), *converted.parameters()]
    for mine, right in zip((*given, *ours.parameters()), wanted, strict=True):
        assert_close(mine.grad, right, 1e-5)


def test_weights_convert_both_ways_and_keep_their_names():
    ours, stock = pair(num_layers=2, bidirectional=True)
    assert list(ours.state_dict())[::3] == [
        "kernel",
        "kernel_l0_reverse",
        "kernel_l1",
        "kernel_l1_reverse",
    ]
    stock.float().load_state_dict(
        dict(zip(stock.state_dict(), ours.to_native_weights(), strict=True))
    )
    assert_close(ours(x := torch.randn(3, 6, 5))[0], stock(x)[0], 1e-5)
    with pytest.raises(ValueError, match="takes 16"):
        ours.from_native_weights(*nn.LSTM(5, 7).parameters())
    with pytest.raises(ValueError, match=r"must have shape \(4, 3, 7\)"):
        ours(x, [torch.zeros(1, 3, 7)] * 2)


def test_state_sequences_are_in_the_order_of_time():
    ours, _ = pair(num_layers=2, bidirectional=True)
    output, (h, c) = ours(x := torch.randn(3, 6, 5), lengths=LENGTHS)
    ours.return_state_sequence = True
    every_h, every_c = ours(x, lengths=LENGTHS)[1]
    assert torch.equal(torch.cat([*every_h[2:]], -1), output)
    assert torch.equal(every_c[::2, torch.arange(3), LENGTHS - 1], c[::2])
    assert torch.equal(every_h[1::2, :, 0], h[1::2])
