"""Runs a plan on the device. It owns every stream, event and buffer."""
