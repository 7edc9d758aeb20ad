"""Moondream's dialect."""
