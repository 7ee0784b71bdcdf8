"""Background duties that keep the fleet in shape between requests."""
