"""A model's files: where they are, and whether they are whole. No torch."""
