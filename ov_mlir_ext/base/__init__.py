"""Errors, settings, the disk cache and child processes."""
