"""`fuse(model, layers=True)`: runs the modules of a model's body on the kernels in `layers/`.

No architecture is named here. `install.py` gives each module that might be a known layer a record
(`record.py`). A probe (`probing.py`) then runs the module's own forward on a copy with random
values, and compares it with the kernel's formula. It does so again whenever the module's settings
or its input's dtype change. `linears.py`, `mlps.py`, `norms.py` and `rotary.py` hold the probes,
`steadiness.py` extends them to other lengths, and `attention.py` intercepts calls of
`scaled_dot_product_attention`.
"""
