"""All of the control plane's I/O: gRPC, HTTP, the store and telemetry, around `Cluster`.

Start with `server`, which assembles a control plane. `election` decides when it leads, and for
each term `leader_gate` builds a fresh `Cluster` with a `Runtime` and the gRPC services.
"""
