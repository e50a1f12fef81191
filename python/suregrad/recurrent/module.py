"""The `LSTM` module: its parameters, the checks on its arguments, and its random masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad import backends
from suregrad._core import argument_checks, torch_private
from suregrad._core.errors import BackendError
from suregrad.backends.library import MAX_LSTM_WIDTH
from suregrad.recurrent import operators
from suregrad.recurrent.interface import Layer

State = tuple[Tensor, Tensor]
_NAMES = "kernel", "recurrent_kernel", "bias"
_NATIVE_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _swap_middle_gates(tensor: Tensor) -> Tensor:
    """Converts between our gate order, i, g, f, o, and torch's, i, f, g, o, along dimension 0."""
    first, second, third, last = tensor.detach().chunk(4)
    return torch.cat([first, third, second, last])


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {shape}.")


@torch_private.graph_break
def _checked_lengths(lengths: Any, time: int, batch: int) -> Tensor:
    given = torch.as_tensor(lengths)
    if batch and (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool):
        raise TypeError(f"lengths has dtype {given.dtype}, but must hold whole numbers.")
    _check_shape("lengths", given, (batch,))
    for place, length in enumerate(given.tolist()):
        if not 0 <= length <= time:
            raise ValueError(f"lengths[{place}] is {length}, but the input has {time} time steps.")
    return given.long()


def _reversed(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    """[time, batch, features] with each sequence backwards. Its padding stays where it is."""
    if lengths is None:
        return sequence.flip(0)
    time, batch = (torch.arange(size, device=lengths.device) for size in sequence.shape[:2])
    steps = time[:, None]
    return sequence[torch.where(steps < lengths, lengths - 1 - steps, steps), batch]


class LSTM(nn.Module):
    """A fused LSTM, with the parameters and the meaning of `haste_pytorch.LSTM`.

    Each time step computes::

        i, g, f, o = (x @ kernel + h @ recurrent_kernel + bias).chunk(4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    It works under autocast and `torch.compile`. It has no double backward.

    Args:
        input_size: The number of features in the input.
        hidden_size: The number of features in h and in c.
        batch_first: The input and the output are ``[batch, time, ...]`` instead of
            ``[time, batch, ...]``.
        forget_bias: The forget gate's initial bias. It is not added again in forward.
        dropout: In training, the chance that an element of the recurrent kernel is dropped
            (DropConnect). One mask serves all the time steps of a call.
        zoneout: In training, the chance that an element of h keeps its previous value at a step.
            In evaluation, h keeps this share of its previous value.
        return_state_sequence: Return every step's h and c as the state, not only the last.
        num_layers: The number of layers, each of which takes the output of the one before.
        bidirectional: Each layer also runs backwards in time, and joins the two outputs.
        backend: ``"auto"``, ``"native"``, ``"portable"`` or ``"reference"``, as for
            `linear_cross_entropy`.

    Attributes:
        kernel: The weights on the input, ``[input_size, 4 * hidden_size]``.
        recurrent_kernel: The weights on h, ``[hidden_size, 4 * hidden_size]``.
        bias: ``[4 * hidden_size]``. In all three, the gates are in the order i, g, f, o. Those of
            later layers and of the backward direction have `torch.nn.LSTM`'s suffixes, as in
            ``kernel_l1`` and ``bias_l0_reverse``.

    Raises:
        TypeError: `batch_first` is not a bool, as when it is given `torch.nn.LSTM`'s `num_layers`.
        ValueError: A size or a chance is out of range, or the backend is unknown.
        BackendError: The backend is ``"gpu"``, which has no LSTM.
    """

    kernel: nn.Parameter
    recurrent_kernel: nn.Parameter
    bias: nn.Parameter
    num_layers, bidirectional = 1, False  # for a module that was pickled without them
    # The code reads only these: a subclass from before those two may have its own of their names.
    _layer_count, _directions = 1, 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        batch_first: bool = False,
        forget_bias: float = 1.0,
        dropout: float = 0.0,
        zoneout: float = 0.0,
        return_state_sequence: bool = False,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        positive = "an integer, 1 or more"
        self.input_size = argument_checks.integer("input_size", input_size, 1, positive)
        self.hidden_size = argument_checks.integer("hidden_size", hidden_size, 1, positive)
        argument_checks.check_limit("input_size", self.input_size, MAX_LSTM_WIDTH)
        argument_checks.check_limit("hidden_size", self.hidden_size, MAX_LSTM_WIDTH)
        self.dropout = argument_checks.number("dropout", dropout, 0, 1, "a number from 0 to 1")
        self.zoneout = argument_checks.number("zoneout", zoneout, 0, 1, "a number from 0 to 1")
        if not isinstance(batch_first, bool):
            raise TypeError(
                f"batch_first is {batch_first!r}, but must be True or False. Unlike torch.nn.LSTM, "
                "this takes num_layers by keyword."
            )
        if not isinstance(bidirectional, bool):
            raise TypeError(f"bidirectional is {bidirectional!r}, but must be True or False.")
        self.num_layers = argument_checks.integer("num_layers", num_layers, 1, positive)
        self.bidirectional = bidirectional
        self._layer_count, self._directions = self.num_layers, 2 if bidirectional else 1
        backends.check_name(backend)
        if backend == "gpu":
            raise BackendError('The LSTM has no "gpu" backend. Use backend="auto".')
        self.batch_first, self.forget_bias = batch_first, forget_bias
        self.return_state_sequence, self.backend = return_state_sequence, backend
        gates = 4 * self.hidden_size
        for cell, suffix in enumerate(self._suffixes()):
            inputs = (
                self.input_size if cell < self._directions else self._directions * self.hidden_size
            )
            shapes = (inputs, gates), (self.hidden_size, gates), (gates,)
            for name, shape in zip(_NAMES, shapes, strict=True):
                self.register_parameter(name + suffix, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    def _suffixes(self) -> list[str]:
        """One for each cell, which is one direction of one layer, in the order of the state."""
        ends = ["", "_reverse"][: self._directions]
        return ["", *[f"_l{layer}{end}" for layer in range(self._layer_count) for end in ends][1:]]

    def _cells(self) -> list[list[Tensor]]:
        return [[getattr(self, name + suffix) for name in _NAMES] for suffix in self._suffixes()]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises the parameters afresh, in place.

        Each gate gets Xavier's uniform weights on the input, and orthogonal weights on h. The bias
        is `forget_bias` for the forget gate, and zero for the others.
        """
        for kernel, recurrent_kernel, bias in self._cells():
            for on_input, on_h in zip(
                kernel.chunk(4, 1), recurrent_kernel.chunk(4, 1), strict=True
            ):
                nn.init.xavier_uniform_(on_input)
                on_h.copy_(nn.init.orthogonal_(on_h.new_empty(on_h.shape, dtype=torch.float32)))
            _, _, forget_gate, _ = bias.zero_().chunk(4)
            forget_gate.fill_(self.forget_bias)

    def to_native_weights(self) -> tuple[nn.Parameter, ...]:
        """Converts the parameters to the layout of `torch.nn.LSTM`.

        Returns:
            New parameters ``(weight_ih, weight_hh, bias_ih, bias_hh)``, for each layer and
            direction in turn. They share no memory with this module. Each of the two biases holds
            half of `bias`.
        """
        parts = [x for a, b, bias in self._cells() for x in (a.T, b.T, bias / 2, bias / 2)]
        return tuple(nn.Parameter(_swap_middle_gates(each).contiguous()) for each in parts)

    @torch.no_grad()
    def from_native_weights(
        self,
        weight_ih: Tensor,
        weight_hh: Tensor,
        bias_ih: Tensor,
        bias_hh: Tensor,
        *others: Tensor,
    ) -> None:
        """Loads the parameters of a `torch.nn.LSTM`, in the order of its `parameters()`.

        The values are copied in place, so an optimizer that holds this layer's parameters keeps
        working.

        Args:
            weight_ih: ``[4 * hidden_size, input_size]``.
            weight_hh: ``[4 * hidden_size, hidden_size]``.
            bias_ih: ``[4 * hidden_size]``.
            bias_hh: ``[4 * hidden_size]``. The two biases are added into `bias`.
            *others: The same four for each further layer and direction.

        Raises:
            ValueError: A shape is wrong. The layer is left as it was.
        """
        given, cells = (weight_ih, weight_hh, bias_ih, bias_hh, *others), self._cells()
        if len(given) != 4 * len(cells):
            raise ValueError(
                f"{len(given)} tensors were given, but this LSTM takes {4 * len(cells)}."
            )
        fours = [given[start : start + 4] for start in range(0, len(given), 4)]
        for suffix, (a, b, bias), four in zip(self._suffixes(), cells, fours, strict=True):
            for name, tensor, own in zip(_NATIVE_NAMES, four, (a.T, b.T, bias, bias), strict=True):
                _check_shape(name + suffix, tensor, tuple(own.shape))
        for (kernel, recurrent_kernel, bias), (ih, hh, *biases) in zip(cells, fours, strict=True):
            kernel.copy_(_swap_middle_gates(ih).T)
            recurrent_kernel.copy_(_swap_middle_gates(hh).T)
            bias.copy_(_swap_middle_gates(biases[0] + biases[1]))

    def _checked_input(self, input: Tensor) -> Tensor:
        """The input as [time, batch, input_size]."""
        argument_checks.check_floats("input", input)
        layout, time_dim = ("batch, time", 1) if self.batch_first else ("time, batch", 0)
        if input.ndim != 3 or input.shape[2] != self.input_size or input.shape[time_dim] == 0:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but must be [{layout}, {self.input_size}], "
                "with at least one time step."
            )
        argument_checks.check_limit("The number of time steps", input.shape[time_dim])
        argument_checks.check_limit("Time steps * batch size", input.shape[0] * input.shape[1])
        return self._swap_time_and_batch(input)

    def _swap_time_and_batch(self, sequence: Tensor) -> Tensor:
        """Converts between the caller's layout and time first, in either direction."""
        return sequence.transpose(0, 1) if self.batch_first else sequence

    def _zoneout_mask(self, input: Tensor) -> Tensor | None:
        if not self.zoneout:
            return None
        shape = input.shape[0], input.shape[1], self.hidden_size
        if self.training:
            return input.new_empty(shape).bernoulli_(1 - self.zoneout)
        dtype = torch.promote_types(input.dtype, torch.float32)
        return input.new_full((), 1 - self.zoneout, dtype=dtype).expand(shape)

    def _check_state(self, input: Tensor, state: Any) -> None:
        shape = self._layer_count * self._directions, input.shape[1], self.hidden_size
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError(f"state must be a pair (h, c), each [{shape[0]}, batch, hidden_size].")
        for place, part in enumerate(state):
            argument_checks.check_floats(f"state[{place}]", part, input.device)
            _check_shape(f"state[{place}]", part, shape)

    def _layer(self, input: Tensor, weights: list[Tensor], state: list[Tensor]) -> Layer:
        """Draws one cell's masks, and casts to autocast's dtype if that is on."""
        update = self._zoneout_mask(input)
        named = {"input": input, **dict(zip(_NAMES, weights, strict=True))}
        if self.training and self.dropout:
            named["recurrent_kernel"] = F.dropout(named["recurrent_kernel"], self.dropout)
        named.update({f"state[{place}]": part for place, part in enumerate(state)})
        autocast = None
        if input.dtype != torch.float64:
            autocast = argument_checks.active_autocast(input.device.type)
        for name, tensor in named.items():
            argument_checks.check_floats(name, tensor, input.device)
            if autocast is None and tensor.dtype != input.dtype:
                raise TypeError(
                    f"{name} has dtype {tensor.dtype}, but input has {input.dtype}. Cast one of "
                    "them, or use torch.autocast."
                )
        cast = [x if autocast is None else x.to(autocast) for x in named.values()]
        input, kernel, recurrent_kernel, bias, *initial = cast
        h0, c0 = initial or (None, None)
        return Layer(input, kernel, recurrent_kernel, bias, h0, c0, update)

    def _final_state(self, steps: Tensor, initial: Tensor | None, lengths: Tensor | None) -> Tensor:
        """The h or c to return, from every step's, which is [time, batch, hidden]."""
        if lengths is None:
            return steps[-1:].clone()
        batch = torch.arange(len(lengths), device=lengths.device)
        last = steps[(lengths - 1).clamp(min=0), batch]  # [batch, hidden]
        return torch.where(lengths[:, None] > 0, last, 0 if initial is None else initial)[None]

    def forward(
        self,
        input: Tensor,
        state: State | None = None,
        lengths: Sequence[int] | Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Runs every layer over every time step.

        Args:
            input: ``[time, batch, input_size]``, or ``[batch, time, input_size]`` with
                `batch_first`. There must be at least one time step.
            state: The initial ``(h, c)``, each ``[layers * directions, batch, hidden_size]``. Zeros
                by default.
            lengths: For each sequence, the number of steps after which its final state is taken,
                from 0 (the initial state) to all of them. It does not mask the output. The
                backward direction starts from there, as for a packed sequence.

        Returns:
            ``(output, (h, c))``. The output is the last layer's h at every step, laid out like the
            input, with the two directions side by side. h and c are the final state, shaped like
            the initial one. With `return_state_sequence` they hold every step's state instead, laid
            out like the input behind their first dimension.

        Raises:
            TypeError: The dtypes differ outside autocast, `state` is not a pair, or `lengths` does
                not hold whole numbers.
            ValueError: A shape is wrong, or a length is out of range.
        """
        input = self._checked_input(input)
        ends = None
        if lengths is not None:
            ends = _checked_lengths(lengths, *input.shape[:2]).to(input.device)
        if state is not None:
            self._check_state(input, state)
        outputs, states = [], []
        for cell, weights in enumerate(self._cells()):
            initial = [] if state is None else [part[cell] for part in state]
            output, final = self._run(input, weights, initial, ends, bool(cell % self._directions))
            outputs.append(output)
            states.append(final)
            if len(outputs) == self._directions:
                input, outputs = torch.cat(outputs, -1) if len(outputs) > 1 else output, []
        if len(states) > 1:
            states = [(torch.cat([x[0] for x in states]), torch.cat([x[1] for x in states]))]
        return self._swap_time_and_batch(input), states[0]

    def _run(
        self, input: Tensor, weights: list[Tensor], state: list[Tensor], ends: Any, backwards: bool
    ) -> tuple[Tensor, State]:
        """One cell's output, [time, batch, hidden], and its part of the state to return."""
        layer = self._layer(_reversed(input, ends) if backwards else input, weights, state)
        h, c = operators.lstm(
            layer, backends.resolve(self.backend, input.device, layer.input.dtype)
        )
        output = _reversed(h, ends) if backwards else h
        if self.return_state_sequence:
            c = _reversed(c, ends) if backwards else c
            return output, (
                self._swap_time_and_batch(output)[None],
                self._swap_time_and_batch(c)[None],
            )
        return output, (self._final_state(h, layer.h0, ends), self._final_state(c, layer.c0, ends))

    def extra_repr(self) -> str:
        options = "batch_first", "dropout", "zoneout", "return_state_sequence", "bidirectional"
        chosen = (f"{name}={getattr(self, name)}" for name in options if getattr(self, name))
        layers = [f"num_layers={self._layer_count}"] * (self._layer_count > 1)
        return ", ".join([str(self.input_size), str(self.hidden_size), *layers, *chosen])
