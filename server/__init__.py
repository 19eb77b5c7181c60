"""The local Prefect server, and the limits of the cards on any server."""
