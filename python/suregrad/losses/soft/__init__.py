"""Losses and log-probabilities with more than one label a token. They share one operator.

`functional.py` has what users call, `operator.py` the operator `suregrad::soft` and its backward,
and `passes.py` runs the backends. `backends/soft.py` is the contract with those.
"""
