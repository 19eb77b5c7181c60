"""The source for a pytest suite."""

from collections.abc import Mapping

from npuflow.sources.pytest.settings import PytestEntry as PytestEntry
from npuflow.sources.source import Host, Listing, Source
from npuflow.suites.entry import Entry


class PytestSource(Source):
    entry_model = PytestEntry

    def workers_asked(self, entry: Entry, environ: Mapping[str, str]) -> int | None:
        from npuflow.sources.pytest.arguments import workers_asked

        return workers_asked(
            entry.settings.args, entry.template.cwd, {**environ, **entry.template.env}
        )

    async def list_tests(self, entry: Entry, host: Host) -> Listing:
        from npuflow.sources.pytest.listing import list_tests

        return await list_tests(entry, host)


SOURCE = PytestSource()
