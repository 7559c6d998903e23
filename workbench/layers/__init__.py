"""What each layer means: parameters, shapes, reference, probes and sample cases."""
