"""Who runs next: the queue, rows, KV pages and the prefix cache. No tensors."""
