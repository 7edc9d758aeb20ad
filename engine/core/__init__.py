"""The loop, its process, its start and its timeline."""
