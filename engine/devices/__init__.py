"""Streams, events, buffers and graphs."""
