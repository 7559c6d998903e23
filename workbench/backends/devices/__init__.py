"""Devices, and memory on them."""
