"""The sidecar: an engine's supervisor, and a gateway to the whole cluster.

Its layers, each of which imports only those before it, are `api`, `telemetry`, `http`, `engine`,
`cluster` and `gateway`. The top-level modules and `nodes` put them together, starting from
`sidecar.py`.

This package is internal, and any name in it may change.
"""
