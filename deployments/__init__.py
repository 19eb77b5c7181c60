"""Deployments, their schedules and their work pool."""
