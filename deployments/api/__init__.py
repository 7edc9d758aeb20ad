"""The HTTP dialects. Each reads a body into a Call, and writes a reply from Deltas. No Ray."""
