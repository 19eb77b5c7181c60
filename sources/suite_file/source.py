"""The source for npuflow.yaml."""

from pathlib import Path
from typing import Any

from npuflow.sources.source import OpenedSuite, Source
from npuflow.suites.errors import InputError

SUITE_FILES = ("npuflow.yaml", "npuflow.yml", "npuflow.json")


class SuiteFileSource(Source):
    looks_for = SUITE_FILES[0]

    def locate(self, path: Path) -> Path | None:
        if not path.is_dir():
            return None if path.suffix == ".toml" else path
        files = [name for name in SUITE_FILES if (path / name).is_file()]
        if len(files) > 1:
            raise InputError(f"{path}: holds {' and '.join(files)}. Name the one to use.")
        return path / files[0] if files else None

    def open(self, path: Path, options: Any, *, will_run: bool) -> OpenedSuite:
        from npuflow.sources.suite_file.expansion import read_suite_file

        return OpenedSuite(read_suite_file(path))


SOURCE = SuiteFileSource()
