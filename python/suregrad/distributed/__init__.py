"""Who owns a weight under FSDP and DeepSpeed and when it is gathered, and small collectives."""
