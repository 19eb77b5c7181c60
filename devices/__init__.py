"""Find, select, probe and lock cards."""
