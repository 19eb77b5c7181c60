"""Hold and probe the cards of a run."""
