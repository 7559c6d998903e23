"""Results, as frozen records."""
