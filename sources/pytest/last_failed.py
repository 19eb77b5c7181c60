"""Keep pytest's own list of failed tests up to date, so that `--lf` and `--ff` know of this run."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from npuflow.files.atomic import write_atomically


def update_last_failed(cache: Path, has_failed: Mapping[str, bool]) -> None:
    """`has_failed` is by node id. As in pytest, a cache that cannot be written is no error."""
    file = cache / "v" / "cache" / "lastfailed"
    before: dict[str, bool] = {}
    with suppress(OSError, ValueError, TypeError):
        before = dict.fromkeys(json.loads(file.read_bytes()), True)
    # A file is in the list if it could not be collected.
    files = dict.fromkeys((node_id.partition("::")[0] for node_id in has_failed), False)
    after = {name: True for name, failed in {**before, **files, **has_failed}.items() if failed}
    if after != before:
        with suppress(OSError):
            if not cache.exists():
                cache.mkdir(parents=True)
                (cache / ".gitignore").write_text("*\n")
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, json.dumps(after, indent=2))
