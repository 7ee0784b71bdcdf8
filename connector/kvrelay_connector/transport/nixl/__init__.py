"""One-sided reads through NIXL. The KV connection still says when, and whether they count."""
