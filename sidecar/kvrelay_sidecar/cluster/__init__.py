"""The other sidecars and the control plane, as this sidecar sees them."""
