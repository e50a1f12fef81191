"""`LSTM`: a fused recurrent layer.

1. `module.py` checks the arguments, draws the dropout and zoneout masks, and makes a `Layer`.
2. `operators.py` runs the layer as one autograd node. On a backend's first use, it compares that
   backend with `float64.py`.
3. The backend, `native.py` or `portable.py`, gives every step's h and c. `interface.py` is its
   contract.
4. `module.py` picks each sequence's final state from those.
"""
