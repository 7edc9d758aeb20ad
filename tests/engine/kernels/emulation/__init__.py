"""The CPU kernels, compiled for other processors and run under qemu-user."""
