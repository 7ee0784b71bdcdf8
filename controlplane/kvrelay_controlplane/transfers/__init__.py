"""Tracks each KV transfer from its plan to its outcome."""
