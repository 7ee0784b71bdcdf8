"""Version 1 of kvrelay's protos and their stubs. The `.proto` files here are the reference."""

PROTOCOL_VERSION = 1
