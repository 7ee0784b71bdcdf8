"""Access to a worker's KV cache as bytes, on the host or on a GPU."""
