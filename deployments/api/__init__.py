"""The HTTP dialects, a folder each, without Ray. dialect.py says what one is, and routes.py lists them."""
