"""Where the history and the local Prefect server keep their data."""

import os
from pathlib import Path


def home() -> Path:
    """May not exist yet."""
    if named := os.environ.get("NPUFLOW_HOME"):
        return Path(named).expanduser().absolute()
    from platformdirs import user_data_path  # off the start-up path where a home is named

    return user_data_path("npuflow")
