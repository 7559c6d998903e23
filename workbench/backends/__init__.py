"""The ways to run a case."""
