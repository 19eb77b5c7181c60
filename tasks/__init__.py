"""The build, run and verify tasks."""
