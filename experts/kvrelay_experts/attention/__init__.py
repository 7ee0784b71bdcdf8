"""The attention engine's side: expert layers that have no weights and call FFN workers."""
