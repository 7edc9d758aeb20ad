"""A soak under faults: `python -m benchmarks.soak`, from the repository's root."""
