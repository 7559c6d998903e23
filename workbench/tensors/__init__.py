"""Number formats, memory layouts and allocation."""
