"""From outputs to verdicts."""
