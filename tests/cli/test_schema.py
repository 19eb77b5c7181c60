import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from commands import npuflow

from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError

REPO = Path(__file__).resolve().parents[2]
PAGES = [REPO / f"docs/reference/{name}.md" for name in ("suite-file", "pytest", "ctest")]


@pytest.fixture(scope="module")
def schema():
    done = npuflow("schema")
    assert (done.returncode, done.stderr) == (0, "")
    schema = json.loads(done.stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return schema


def verdicts(schema, folder, text):
    """Whether an editor accepts the text, and whether npuflow does."""
    editor = jsonschema.Draft202012Validator(schema).is_valid(yaml.safe_load(text))
    (folder / "npuflow.yaml").write_text(text)
    try:
        load_suite(folder)
    except InputError:
        return editor, False
    return editor, True


GOOD = ["group: 007", "build: [a, true]", "build: null", "env: {A: 1, B: no}"]
GOOD += ["cards: 0.25", "cards: all", "locks: port", "tags: [a, b]", "skip_exit_codes: [5, 77]"]
GOOD += ["metrics: {t: {better: lower, tolerance: 5%}}", "matrix: {n: [1, 2]}, exclude: [{n: 1}]"]
GOOD += ["timeout: 1.5", "timeout: 1h30m", "timeout: auto", "timeout: none", "timeout: null"]
GOOD += ["matrix: {n: [1, a], m: 2}", "memory: 2 GiB", "skip: false", "xfail: why", "retries: 0"]
GOOD += ["matrix: {f: {glob: '*.yaml'}}"]
BAD = [
    "matrix: {f: {globs: x}}",
    "verfy: x",
    "timeout: soon",
    "timeout: 0",
    "env: [A]",
    "matrix: {n: []}",
    "retries: -1",
]
BAD += ["cards: -1", "metrics: {t: {better: lower}}", "metrics: [t]"]
BAD += ["matrix: {a-b: [1]}", "skip: true", "memory: 2", "memory: lots", "card: maybe"]


@pytest.mark.parametrize("keys", GOOD + BAD)
def test_the_schema_and_the_reader_agree_on_what_users_type(schema, tmp_path, keys):
    text = f"cases: [{{name: 1.10, run: x, {keys}}}]"
    assert verdicts(schema, tmp_path, text) == (keys in GOOD,) * 2


def test_the_example_and_the_manual_s_suites_are_valid(schema, tmp_path):
    (tmp_path / "ops/custom").mkdir(parents=True)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/add.py").touch()
    pages = "".join(path.read_text() for path in (REPO / "README.md", *REPO.glob("docs/**/*.md")))
    texts = re.findall(r"```yaml\n(version: 2\n.*?)```", pages, re.DOTALL)
    assert len(texts) > 5
    for text in [*texts, (REPO / "examples/kernels/npuflow.yaml").read_text()]:
        assert verdicts(schema, tmp_path, text) == (True, True), text


def test_the_manual_has_every_key(schema):
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
    manual = "".join(page.read_text() for page in PAGES)
    assert {key for key in keys if f"`{key}`" not in manual} == set()
