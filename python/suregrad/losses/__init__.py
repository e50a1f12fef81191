"""The losses: argument checks, labels, reductions and autograd, shared by every backend."""
