"""Sends the head's work in TRL's trainers to our kernels, for fused models only.

From 1.20, TRL never calls a model's head. It hands the weight to chunked functions of its own, so
deferred logits never arise. While any model is fused, `patches.py` replaces those functions with
ones that ask whose head they were given, and `functions.py` computes what they would have.
An older TRL reads `.logits`, and needs none of this.
"""
