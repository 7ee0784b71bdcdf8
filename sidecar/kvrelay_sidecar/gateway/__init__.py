"""The life of a client's request: where it runs, and what happens when that fails."""
