"""The LSTM: positional arguments, states, lengths, and the weights of `torch.nn.LSTM`."""

import torch
from fixed import filled, raised, values, with_gradients

import suregrad

input = values(0, 4, 2, 3).requires_grad_()
state = values(1, 1, 2, 5).requires_grad_(), values(2, 1, 2, 5).requires_grad_()
results = {}

layer = filled(suregrad.LSTM(3, 5))
results["defaults"] = with_gradients(layer(input), input, *layer.parameters())
results["state and lengths"] = with_gradients(layer(input, state, [0, 3]), input, *state)
results["native weights"] = [x.detach() for x in layer.to_native_weights()]

layer = suregrad.LSTM(3, 5, True, 0.5, 0.3, 0.2, True)
results["initial bias"] = layer.bias.detach().clone()
found = filled(layer).eval()(input=input.transpose(0, 1), state=state, lengths=None)
results["by position"] = with_gradients(found, input, *layer.parameters())

stock, layer = filled(torch.nn.LSTM(3, 5)), suregrad.LSTM(input_size=3, hidden_size=5)
layer.from_native_weights(*stock.parameters())
results["from torch"] = with_gradients(layer(input), input)
layer.from_native_weights(**{name[:-3]: 2 * x for name, x in stock.named_parameters()})
results["from torch, by keyword"] = dict(layer.state_dict())


class Stack(suregrad.LSTM):
    """Depth and a second direction, as one had to add them."""

    def __init__(self, size, num_layers):
        super().__init__(size, size)
        self.num_layers, self.bidirectional = num_layers, True

    def forward(self, input):
        for _ in range(self.num_layers):
            input = super().forward(input)[0] + super().forward(input.flip(0))[0].flip(0)
        return input


results["subclass"] = with_gradients(filled(Stack(3, 2))(input), input)
results["errors"] = {
    "num_layers by position": raised(suregrad.LSTM, 3, 5, 2),
    "dropout": raised(suregrad.LSTM, 3, 5, dropout=2),
    "input": raised(layer, input[0]),
    "state": raised(layer, input, state[0]),
    "lengths": raised(layer, input, None, [5, 1]),
    "native weights": raised(layer.from_native_weights, input, input, input, input),
}
