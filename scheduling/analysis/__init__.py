"""Explain a plan or a run: where the time went, and what would shorten it."""
