"""`kvrelay up`: a whole cluster on this host, each part in a process of its own."""
