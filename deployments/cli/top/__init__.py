"""Watching a running server from a terminal."""
