"""Arithmetic that says where a block's bytes are. Nothing here does I/O."""
