"""Each operation's meaning in float64. Importing a module here adds its formulas to the table."""

from suregrad.doctor.reference.formulas import (
    attention,
    convolution,
    elementwise,
    indexing,
    losses,
    movement,
    normalization,
    optimizers,
    own,
    own_layers,
    own_lstm,
    own_soft,
    products,
    recurrent,
    reductions,
)

__all__ = [
    "attention",
    "convolution",
    "elementwise",
    "indexing",
    "losses",
    "movement",
    "normalization",
    "optimizers",
    "own",
    "own_layers",
    "own_lstm",
    "own_soft",
    "products",
    "recurrent",
    "reductions",
]
