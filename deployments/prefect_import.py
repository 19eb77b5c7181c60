"""Import Prefect for a command, where the user's settings files cannot break it."""

import os
from contextlib import AbstractContextManager, chdir
from importlib import import_module
from pathlib import Path

from npuflow.server.settings import NO_PROFILE, read_settings
from npuflow.suites.messages import Notify


def away_from_users_files() -> AbstractContextManager[None]:
    """Prefect reads .env, prefect.toml and pyproject.toml from the current folder."""
    return chdir(Path(__file__).parent)


def import_prefect(notify: Notify | None) -> None:
    """It takes seconds. With `notify`, Prefect gets the settings of those files that are sound."""
    os.environ.update(read_settings(notify) if notify else NO_PROFILE)
    with away_from_users_files():
        import_module("prefect.context")
        import_module("prefect.workers.process")
