"""Users' kernels, one file for each language."""
