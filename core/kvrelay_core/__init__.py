"""The few things that every kvrelay process shares."""
