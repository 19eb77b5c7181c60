"""Sarkar coarsening of task graphs."""
