"""The kernels for `Quantized` weights. One generator writes a kernel for each `Layout` that a model uses."""
