"""What limits the next token from the host: grammars and lists of tokens."""
