"""HTTP connections, without knowledge of what they carry."""
