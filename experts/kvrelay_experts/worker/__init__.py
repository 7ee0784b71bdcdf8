"""The FFN worker: one shard of the experts, and no engine."""
