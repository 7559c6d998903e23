"""Each function here takes the evidence and its bad elements, and gives a finding if its pattern fits."""
