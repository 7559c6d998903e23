"""The process in which kernels may crash."""
