"""The FFN worker: a process that serves one shard of the experts, and runs no engine."""
