"""The model families. Each is a spec, weight names and, if it sees, a processor. No torch."""
