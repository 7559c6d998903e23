"""A layer with its data."""
