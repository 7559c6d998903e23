"""How each layer calls its kernels. Each module maps layer names to functions in LAUNCHES."""
