"""The sidecar's own engine: its process, its connector, its health and the legs that it runs."""
