"""Faults that spread, on a cluster of its own: most of them cost an engine its life."""
