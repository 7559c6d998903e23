"""A reference as a graph of primitives, and what can be derived from it."""
