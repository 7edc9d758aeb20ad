"""The configs of speculators: drafters that read their target's hidden states. `methods.py` registers them."""
