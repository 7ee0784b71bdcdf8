"""The sidecar: an engine's supervisor, and a gateway to the whole cluster."""
