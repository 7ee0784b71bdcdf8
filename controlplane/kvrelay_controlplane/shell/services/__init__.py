"""The gRPC services, and who may call them."""
