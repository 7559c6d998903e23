"""Run, trace and plan a whole network."""
