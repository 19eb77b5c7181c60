"""The source for an asc-devkit checkout."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from npuflow.devices.cpus import auto_jobs, auto_make_jobs
from npuflow.devices.discovery import find_cards, presmoke_arch
from npuflow.sources.presmoke.options import CASES, TreeOptions
from npuflow.sources.source import OpenedSuite, Source
from npuflow.suites.errors import InputError
from npuflow.suites.quantities import split_ids

DEFAULT_ARCH = "dav-2201"


class PresmokeSource(Source):
    looks_for = f"presmoke's {CASES}"

    def locate(self, path: Path) -> Path | None:
        return path if (path / CASES).is_dir() else None

    def open(self, path: Path, options: Any, *, will_run: bool) -> OpenedSuite:
        """The cards are found here only if they must tell the arch."""
        from npuflow.sources.presmoke import host, tree

        if options is None:
            usual = os.environ.get("PRESMOKE_ARCH") or DEFAULT_ARCH
            plain = TreeOptions(arch=usual, make_jobs="1")
            return OpenedSuite(tree.read_presmoke_tree(path, plain, env_script=host.cann_script()))
        arch = options.arch or os.environ.get("PRESMOKE_ARCH")
        environ = host.cann_environment(path) if will_run or not arch else dict(os.environ)
        found = None
        if not arch:
            wanted = split_ids(options.cards) if will_run else None
            found = find_cards(options.device, wanted, environ=environ)
            arch = presmoke_arch(found.cards)
        if not arch:
            raise InputError(
                "No card here tells the arch. Pass --arch dav-2201 or --arch dav-3510."
            )
        jobs = auto_jobs() if options.jobs == "auto" else int(options.jobs)
        cap = auto_make_jobs(jobs) if options.make_jobs == "auto" else int(options.make_jobs)
        settled = options.model_copy(update={"arch": arch, "make_jobs": str(cap)})
        suite = tree.read_presmoke_tree(
            path, settled, runs=options.stages == "all", env_script=host.cann_script()
        )
        if will_run:
            environ = host.with_presmoke_variables(path, environ)
            if getattr(options, "empty_vendors", False):
                # As `prepare` it runs under the checkout's lock, once all input is accepted.
                suite = replace(suite, prepare=host.emptying_vendors(environ))
        return OpenedSuite(suite, environ, found)


SOURCE = PresmokeSource()
