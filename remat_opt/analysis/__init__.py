"""Questions about one plan."""
