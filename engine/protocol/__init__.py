"""What every part of the engine may import: requests and their checks, results, specs and the buffers' layout."""
