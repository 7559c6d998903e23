"""Our own kernels, and the reference."""
