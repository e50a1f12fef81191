"""A transformer's layers on the C kernels, for `fuse(model, layers=True)`.

- `operators.py` makes each C function a `suregrad::` operator, and `known_answers.py` checks them.
- `linear.py`, `norm.py`, `rotary.py` and `attention.py` put them under autograd.
- Each of those also has its layer as a formula in torch, which serves for second derivatives and
  for the probes in `fusion/body`.
"""
