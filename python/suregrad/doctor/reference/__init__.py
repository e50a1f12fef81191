"""Checks one call of an operation against float64 arithmetic in NumPy, outside torch.

1. `operations.py` finds the operation's `Rule` (`rules.py`). Its formula is in `formulas/`, or is
   put together from torch's decomposition of the operation (`decomposition.py`).
2. If the tensors are large, `sampling.py` chooses some of their rows and columns.
3. The formula runs on `Value`s (`values.py`): float64 arrays that carry an error bound through
   every step, so that it gives the right result and its tolerance at once.
4. `comparison.py` judges the kernel's result by that. A long sum in a narrow dtype may get a second
   look (`running_sums.py`).

`check.py` leads a call through these steps, and `kinds.py` judges its shapes and dtypes.
"""
