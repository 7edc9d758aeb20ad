"""A model on a device: one decoder, built from blocks as its spec says."""
