"""`kvrelay up`: a whole cluster on this host, each part in a process of its own.

A part is the control plane, a sidecar with its engine, or an FFN worker.
"""
