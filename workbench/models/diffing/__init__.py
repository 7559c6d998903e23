"""Comparing a model with its conversion, layer by layer."""
