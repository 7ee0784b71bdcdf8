"""Background work that follows the fleet: cache sync, connection warm-up, roles and experts."""
