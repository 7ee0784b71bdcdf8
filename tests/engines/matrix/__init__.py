"""Cases that each need a cluster of their own."""
