"""The runner's side of its link with Prefect."""
