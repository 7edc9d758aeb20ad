"""A GGUF file as a model. Its config and tokenizer are written to a folder in transformers' layout, which names it."""
