"""Moondream 2: a Phi decoder with region heads, which sees one image at the start of its prompt."""
