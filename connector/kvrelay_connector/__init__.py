"""The vLLM KV connector."""
