"""Metrics, logs and spans, made from the effects of the logic."""
