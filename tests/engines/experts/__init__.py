"""Attention engines and FFN workers, as real processes."""
