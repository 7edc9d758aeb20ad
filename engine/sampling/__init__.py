"""From logits to a token: the settings of a row, and the reference for what they mean."""
