"""Refuses tensors that have lost their memory."""

from torch import Tensor


def check_storage(**tensors: Tensor | None) -> None:
    """Refuses a tensor whose storage does not cover it, before anything reads through it."""
    for name, tensor in tensors.items():
        if tensor is None or tensor.numel() == 0:
            continue
        reach = sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        needed = (int(tensor.storage_offset()) + reach + 1) * tensor.element_size()
        try:
            held = tensor.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            continue  # the device hides its storage, so only its own operations ever read it
        if held < needed:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but its storage holds {held} of the "
                f"{needed} bytes that needs. FSDP or ZeRO-3 has probably freed it: keep it "
                "gathered for the loss and its backward."
            )
