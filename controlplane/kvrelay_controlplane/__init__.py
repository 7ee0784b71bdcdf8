"""The control plane, which plans where each request runs and tracks every KV transfer.

This package is internal: its names may change in any release.

Start with `cluster.py`, which holds all of the logic together, and `transfers/transfer.py`. The
layers are, from the bottom: `base`, `fleet`, `controllers`, `planning`, `transfers`, `requests`,
then `membership`, `view` and `cluster`. Each imports only from those before it, and none does I/O.
`shell` connects them to the network, the clock and the store.
"""
