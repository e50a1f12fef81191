"""`fuse`: makes a model's head return deferred logits, so that its loss never builds them.

Deferred logits are a tensor with a shape and a dtype but no storage. "The path of deferred logits"
in docs/architecture.md leads through the files. `record.py`, `watch.py` and `report.py` keep track
of what was fused, and `trl/` serves trainers that never call the head.
"""
