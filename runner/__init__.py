"""Carry out one run: options, planning, cards, commands, retries and resume."""
