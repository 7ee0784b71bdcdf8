"""Version 1 of kvrelay's protos and their stubs. The `.proto` files here are the reference."""

PROTOCOL_VERSION = 2
"""The newest protocol that this release speaks. Version 2 adds loans and handovers."""
OLDEST_PROTOCOL_VERSION = 1
"""The oldest that its sidecars and control planes still speak with each other."""
LEADER_TRAILER = "kvrelay-leader"
"""Marks a standby's refusal, and names the leader if one is known."""
