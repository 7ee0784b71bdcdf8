"""What an operator brings from plain vLLM, on real engines."""
