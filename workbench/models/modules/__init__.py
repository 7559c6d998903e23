"""PyTorch modules, which are really run. PyTorch loads only when one is given."""
