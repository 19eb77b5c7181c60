"""What the runner, which never imports Prefect, has to know of leases."""

LEASE_S = 60  # the shortest that Prefect allows

UNKNOWN_LEASE = "?"
"""A slot that the server may have granted, under a lease whose id never reached us."""
