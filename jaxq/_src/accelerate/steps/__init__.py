"""A rule for each primitive that can take a packed weight. Any other gets the float array."""
