"""Fill the templates of the pages. Users' text is always escaped."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket
from markupsafe import Markup

from npuflow.reports.text import clock, figure, percent, size
from npuflow.suites.text import counted, duration, printable

_TEMPLATES = Path(__file__).parent / "templates"


class _CompiledTemplates(FileSystemBytecodeCache):
    """Compiling takes longer than writing all the reports of a small run, so it is done once."""

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):  # The installation may be read-only.
            super().dump_bytecode(bucket)


ENVIRONMENT = Environment(
    loader=FileSystemLoader(_TEMPLATES),
    bytecode_cache=_CompiledTemplates(str(_TEMPLATES.with_name("__pycache__"))),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters |= {f.__name__: f for f in (clock, counted, duration, figure, percent, size)}
ENVIRONMENT.filters["grouped"] = "{:,}".format
ENVIRONMENT.globals["asset"] = lambda name: Markup((_TEMPLATES / name).read_text(encoding="utf-8"))


def as_script_data(pieces: Iterable[str]) -> Iterator[Markup]:
    """JSON that cannot end the script element which holds it."""
    return (Markup(piece.replace("<", "\\u003c")) for piece in pieces)
