"""Decides where a request runs."""
