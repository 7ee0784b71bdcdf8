"""Translates between vLLM's objects and the connector's. Only this and `connector` import vLLM."""
