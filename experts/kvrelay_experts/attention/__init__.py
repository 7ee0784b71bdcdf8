"""The attention engine's side: expert layers with no weights, which call the pool."""
