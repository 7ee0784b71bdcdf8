"""The code that several kvrelay processes share.

This package is internal: its modules may change in any release.
"""
