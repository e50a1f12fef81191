"""The `LSTM` module: its parameters, the checks on its arguments, and its random masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad import backends, torch_private
from suregrad.backends.library import MAX_LSTM_WIDTH
from suregrad.errors import BackendError
from suregrad.losses import checks
from suregrad.recurrent import operators

State = tuple[Tensor, Tensor]


def _swap_middle_gates(tensor: Tensor) -> Tensor:
    """Between our order, i, g, f, o, and torch's, i, f, g, o. The gates lie along dimension 0."""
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


class LSTM(nn.Module):
    """One LSTM layer, with the parameters and the meaning of `haste_pytorch.LSTM`.

    Args:
        forget_bias: The forget gate's initial bias. It is not added again in forward.
        dropout: DropConnect on the recurrent kernel, with one mask for each call.
        zoneout: The chance that a unit's h stays as it was, at each step.
        return_state_sequence: Return every step's state, not only the last.
        backend: ``"auto"``, ``"native"``, ``"portable"`` or ``"reference"``.

    Attributes:
        kernel, recurrent_kernel, bias: ``[I, 4H]``, ``[H, 4H]`` and ``[4H]``, with the gates in the
            order i, g, f, o.
    """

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
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.input_size = checks.integer("input_size", input_size, 1, "an integer, 1 or more")
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1, "an integer, 1 or more")
        checks.check_limit("input_size", self.input_size, MAX_LSTM_WIDTH)
        checks.check_limit("hidden_size", self.hidden_size, MAX_LSTM_WIDTH)
        self.dropout = checks.number("dropout", dropout, 0, 1, "a number from 0 to 1")
        self.zoneout = checks.number("zoneout", zoneout, 0, 1, "a number from 0 to 1")
        if not isinstance(batch_first, bool):
            raise TypeError(
                f"batch_first is {batch_first!r}, but must be True or False. Unlike torch.nn.LSTM, "
                "this is always one layer: stack several to make more."
            )
        backends.check_name(backend)
        if backend == "gpu":
            raise BackendError('The LSTM has no "gpu" backend. Use backend="auto".')
        self.batch_first, self.forget_bias = batch_first, forget_bias
        self.return_state_sequence, self.backend = return_state_sequence, backend
        self.kernel = nn.Parameter(torch.empty(self.input_size, 4 * self.hidden_size))
        self.recurrent_kernel = nn.Parameter(torch.empty(self.hidden_size, 4 * self.hidden_size))
        self.bias = nn.Parameter(torch.empty(4 * self.hidden_size))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """For each gate: Xavier's uniform weights on the input, and orthogonal ones on h."""
        gates = zip(self.kernel.chunk(4, 1), self.recurrent_kernel.chunk(4, 1), strict=True)
        for on_input, on_h in gates:
            nn.init.xavier_uniform_(on_input)
            on_h.copy_(nn.init.orthogonal_(on_h.new_empty(on_h.shape, dtype=torch.float32)))
        self.bias.zero_().chunk(4)[2].fill_(self.forget_bias)

    def to_native_weights(self) -> tuple[nn.Parameter, ...]:
        """Copies, as `torch.nn.LSTM`'s weight_ih, weight_hh, bias_ih and bias_hh."""
        parts = self.kernel.T, self.recurrent_kernel.T, self.bias / 2, self.bias / 2
        return tuple(nn.Parameter(_swap_middle_gates(each).contiguous()) for each in parts)

    @torch.no_grad()
    def from_native_weights(
        self, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
    ) -> None:
        """Copies them into this layer's parameters, which an optimizer may hold already."""
        gates = 4 * self.hidden_size
        _check_shape("weight_ih", weight_ih, (gates, self.input_size))
        _check_shape("weight_hh", weight_hh, (gates, self.hidden_size))
        _check_shape("bias_ih", bias_ih, (gates,))
        _check_shape("bias_hh", bias_hh, (gates,))
        self.kernel.copy_(_swap_middle_gates(weight_ih).T)
        self.recurrent_kernel.copy_(_swap_middle_gates(weight_hh).T)
        self.bias.copy_(_swap_middle_gates(bias_ih + bias_hh))

    def _time_first(self, input: Tensor) -> Tensor:
        """Checks the input, too."""
        checks.check_floats("input", input)
        layout = "batch, time" if self.batch_first else "time, batch"
        if (
            input.ndim != 3
            or input.shape[2] != self.input_size
            or input.shape[int(self.batch_first)] == 0
        ):
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but must be [{layout}, {self.input_size}], "
                "with at least one time step."
            )
        checks.check_limit("The number of time steps", input.shape[int(self.batch_first)])
        checks.check_limit("Time steps * batch size", input.shape[0] * input.shape[1])
        return input.transpose(0, 1) if self.batch_first else input

    def _operands(self, input: Tensor, state: Any) -> list[Any]:
        """In one dtype, which is autocast's if that is on."""
        recurrent_kernel: Tensor = self.recurrent_kernel
        if self.training and self.dropout:
            recurrent_kernel = F.dropout(recurrent_kernel, self.dropout)
        named = {"input": input, "kernel": self.kernel, "recurrent_kernel": recurrent_kernel}
        named["bias"] = self.bias
        if state is not None:
            if not isinstance(state, (tuple, list)) or len(state) != 2:
                raise TypeError("state must be a pair (h, c), each [1, batch, hidden_size].")
            for name, part in (("state[0]", state[0]), ("state[1]", state[1])):
                checks.check_floats(name, part, input.device)
                _check_shape(name, part, (1, input.shape[1], self.hidden_size))
                named[name] = part[0]
        round_to = (
            None if input.dtype == torch.float64 else checks.active_autocast(input.device.type)
        )
        for name, tensor in named.items():
            checks.check_floats(name, tensor, input.device)
            if round_to is None and tensor.dtype != input.dtype:
                raise TypeError(
                    f"{name} has dtype {tensor.dtype}, but input has {input.dtype}. Cast one of "
                    "them, or use torch.autocast."
                )
        operands = [x if round_to is None else x.to(round_to) for x in named.values()]
        return operands if state is not None else [*operands, None, None]

    def _update(self, input: Tensor) -> Tensor | None:
        if not self.zoneout:
            return None
        shape = input.shape[0], input.shape[1], self.hidden_size
        if self.training:
            return input.new_empty(shape).bernoulli_(1 - self.zoneout)
        dtype = torch.promote_types(input.dtype, torch.float32)
        return input.new_full((), 1 - self.zoneout, dtype=dtype).expand(shape)

    def _final(self, sequence: Tensor, initial: Tensor | None, lengths: Tensor | None) -> Tensor:
        if self.return_state_sequence:
            return (sequence.transpose(0, 1) if self.batch_first else sequence)[None]
        if lengths is None:
            return sequence[-1:].clone()
        batch = torch.arange(len(lengths), device=lengths.device)
        last = sequence[(lengths - 1).clamp(min=0), batch]
        return torch.where(lengths[:, None] > 0, last, 0 if initial is None else initial)[None]

    def forward(
        self,
        input: Tensor,
        state: State | None = None,
        lengths: Sequence[int] | Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Runs the layer over every time step.

        Args:
            input: ``[T, B, I]``, or ``[B, T, I]`` with `batch_first`.
            state: The initial h and c, each ``[1, B, H]``; zeros by default.
            lengths: Picks each sequence's final state. It does not mask the output.

        Returns:
            Every step's h, laid out like the input, and the final h and c, each ``[1, B, H]``.
        """
        input = self._time_first(input)
        ends = None
        if lengths is not None:
            ends = _checked_lengths(lengths, *input.shape[:2]).to(input.device)
        update = self._update(input)
        operands = self._operands(input, state)
        keep = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
        backend = backends.resolve(self.backend, input.device, operands[0].dtype)
        h, c = operators.lstm([*operands, update], keep, backend)
        final = self._final(h, operands[4], ends), self._final(c, operands[5], ends)
        return h.transpose(0, 1) if self.batch_first else h, final

    def extra_repr(self) -> str:
        options = "batch_first", "dropout", "zoneout", "return_state_sequence"
        chosen = (f"{name}={getattr(self, name)}" for name in options if getattr(self, name))
        return ", ".join([str(self.input_size), str(self.hidden_size), *chosen])
