"""One-sided reads through NIXL. The KV connection still announces layers and gives receipts."""
