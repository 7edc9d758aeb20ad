"""The ways in which safetensors checkpoints are quantized, as their configs state them. No torch."""
