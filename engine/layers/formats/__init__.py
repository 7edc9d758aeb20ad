"""The formats of quantized checkpoints. Each has a reader that gives a `Quantized`."""
