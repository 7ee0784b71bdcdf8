"""What kvrelay knows of vLLM's HTTP API. Nothing here does I/O."""
