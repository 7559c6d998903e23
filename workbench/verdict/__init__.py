"""Deciding whether an error is rounding or a fault."""
