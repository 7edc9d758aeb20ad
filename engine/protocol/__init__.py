"""Plain data that every part of the engine may import: requests, results, specs and the buffers' layout."""
