"""Fine-tunes a language model with LoRA and suregrad's loss. Run it with `make demo`."""
