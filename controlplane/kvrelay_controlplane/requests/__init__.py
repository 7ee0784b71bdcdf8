"""Admits, queues and refuses requests."""
