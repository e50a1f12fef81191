"""Losses and checks for models that are sharded with torch.distributed."""
