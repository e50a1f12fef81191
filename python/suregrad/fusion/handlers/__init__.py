"""The torch functions that work on deferred logits without building them.

`rowwise` is the general rule. The other modules choose tokens, or know a faster way for some calls.
Importing one adds its handlers to `registry`. `rules` imports them all, and is the way in.
"""
