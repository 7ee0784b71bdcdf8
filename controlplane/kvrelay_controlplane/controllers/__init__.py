"""Background work that follows the fleet: caches, warm-up, drains, roles, adapters and experts."""
