"""The engine's start and its limits."""
