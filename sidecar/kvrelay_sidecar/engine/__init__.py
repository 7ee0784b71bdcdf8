"""The instance's own engine: its process, its connector, its health and its legs."""
