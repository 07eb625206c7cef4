"""Records, metrics and reports."""
