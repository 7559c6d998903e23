"""Naming the cause of an error."""
