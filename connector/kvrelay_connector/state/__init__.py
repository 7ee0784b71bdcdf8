"""The state machines of both ends of a transfer. Nothing here does I/O."""
