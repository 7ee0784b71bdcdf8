"""All of the control plane's I/O: gRPC, HTTP, the store and telemetry, around `Cluster`."""
