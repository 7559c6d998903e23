"""Number formats, and the arithmetic that a kernel may use."""
