"""An engine that spans hosts has a sidecar on each, and they start and stop it together.

Node 0's sidecar is the *head*. Each of the others is a *follower*, which keeps one gRPC stream, its
*link*, open to the head for each run of the engine.
"""
