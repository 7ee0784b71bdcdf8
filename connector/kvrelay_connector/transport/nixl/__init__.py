"""One-sided reads through NIXL. The KV connection still says when each layer is ready."""
