"""One module per layer family. Each lists its records in LAYERS."""
