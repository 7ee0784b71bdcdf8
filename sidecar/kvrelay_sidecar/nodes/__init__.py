"""An engine that spans hosts has a sidecar on each, and they start and stop it together."""
