"""The `kvrelay` command.

The command line is public. This package is internal: its modules may change in any release.
"""
