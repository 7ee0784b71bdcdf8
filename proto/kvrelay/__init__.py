"""kvrelay's wire contracts."""
