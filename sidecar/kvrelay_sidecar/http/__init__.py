"""The sidecar's HTTP client, and the reading of request bodies. Nothing here knows of pairings."""
