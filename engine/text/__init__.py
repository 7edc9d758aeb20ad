"""Chat templates, tokens to text, and stop strings."""
