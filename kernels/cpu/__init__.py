"""numba kernels, one per module, written over the vectors and tensors of simd/."""
