"""Where a request goes and how many replicas there are. Both are decided from plain data; only the adapter has Ray."""
