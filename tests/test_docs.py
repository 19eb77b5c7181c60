"""The manual agrees with the definitions, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from npuflow.cli.main import COMMANDS, make_app
from npuflow.runner.options import RunOptions

REPO = Path(__file__).parents[1]
PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/**/*.md"))]
COMMAND_LINE = (REPO / "docs/reference/command-line.md").read_text()


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_every_link_leads_to_a_page_and_a_heading(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code(page))
    assert list(filter(is_broken, links)) == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(REPO)) not in readme] == []


def test_the_table_of_options_is_that_of_their_definitions():
    rows = dict(re.findall(r"^\| `--([a-z-]+)` \| (.*) \|$", COMMAND_LINE, re.MULTILINE))
    defined = {}
    for name, field in RunOptions.model_fields.items():
        default = "" if field.default is None or field.default in ([], False) else field.default
        default = 0 if type(field.default) is int and not field.default else default
        defined[name.replace("_", "-")] = f"{default} | {field.description}"
    assert rows == defined


@pytest.mark.slow
@pytest.mark.parametrize("command", [*COMMANDS, "fleet join", "fleet deploy"])
def test_the_manual_names_every_command_and_flag(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    make_app()([*command.split(), "--help"])
    flags = re.findall(r"^│[ *]+(?:[A-Z_-]+ +)?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    manual = "".join(page.read_text() for page in PAGES)
    assert f"`{command}" in COMMAND_LINE
    assert [flag for flag in flags if not re.search(rf"{flag}(?![a-z-])", manual)] == []


def test_the_files_that_the_architecture_names_exist():
    text = (REPO / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`([a-z]+/[a-z_/]*(?:\.py)?)`", text)) - {"x/"}
    assert len(paths) > 30
    assert [path for path in paths if not (REPO / path).exists()] == []
