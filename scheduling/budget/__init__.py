"""Choose the most telling cases that fit in a given time."""
