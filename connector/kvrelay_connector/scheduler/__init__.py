"""The half of the connector that runs beside vLLM's scheduler."""
