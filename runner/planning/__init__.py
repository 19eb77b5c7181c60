"""Turn the selected cases into a plan."""
