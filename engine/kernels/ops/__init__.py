"""The operations, each with its reference in plain torch."""
