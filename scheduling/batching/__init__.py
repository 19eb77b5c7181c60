"""Decide which short cases share a Prefect task."""
