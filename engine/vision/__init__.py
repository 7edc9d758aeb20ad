"""Images: decoding, crops, and their way to the engine."""
