"""Carry out the stages of a plan, and decide the result of each case."""
