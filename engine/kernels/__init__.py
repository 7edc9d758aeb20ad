"""Each operation as a plain torch reference, a Triton kernel and a tuned CPU path."""
