"""Several ops as one plan."""
