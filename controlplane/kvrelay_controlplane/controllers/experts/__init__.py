"""Pools of FFN workers: who holds which shard, and whom attention engines may call."""
