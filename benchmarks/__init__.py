"""Measurements: run them with `make score` and `make bench`."""
