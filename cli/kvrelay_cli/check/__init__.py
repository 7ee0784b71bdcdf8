"""`kvrelay check`: whether KV arrives where it belongs, on the operator's own cluster."""
