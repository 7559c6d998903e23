"""The built-in kernels. They know buffers and integers, and nothing of the references."""
