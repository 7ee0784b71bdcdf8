"""The sidecar's metrics and spans."""
