"""The journal of one run, and the record folded from it."""
