"""One model on one device: text in, tokens through the engine process, text out."""
