"""How each layer calls its kernels. A module that has layers maps their names in LAUNCHES."""
