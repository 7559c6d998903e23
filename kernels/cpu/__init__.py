"""numba kernels, one per module, written over the vector type in lanes.py."""
