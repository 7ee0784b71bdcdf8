"""The instances in the cluster, and what is known of their load, caches and links."""
