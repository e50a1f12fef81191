"""`fuse`: a head that returns deferred logits, and what can be done with those."""
