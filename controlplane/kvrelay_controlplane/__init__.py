"""The control plane: it pairs requests and tracks every transfer."""
