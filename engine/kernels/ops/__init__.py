"""The operations. Each has its reference in plain torch, the cases that check a kernel, and the work that times one."""
