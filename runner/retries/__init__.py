"""Decide whether a case runs again. Nothing here does I/O or reads a clock."""
