import json
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npuflow.sources.registry import load_suite, locate_suite
from npuflow.sources.suite_file import document
from npuflow.suites.case import Step
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Nightly


@pytest.fixture
def load(tmp_path):
    def load(source):
        source = dedent(source).lstrip("\n").encode() if isinstance(source, str) else source
        (tmp_path / "npuflow.yaml").write_bytes(source)
        return load_suite(tmp_path)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(source):
        with pytest.raises(InputError) as caught:
            load(source)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


def test_every_key_reaches_the_suite(load, tmp_path):
    (tmp_path / "ops").mkdir()
    suite = load("""
        version: 1
        name: ops
        env_script: set_env.sh
        prepare: make deps
        device: Ascend
        probe: ./hello
        fatal_markers: ['EE\\d+']
        nightly: {cron: 30 1 * * mon-fri, timezone: Asia/Shanghai}
        cases:
          - {name: lib, build: make}
          - {name: first, run: a}
          - name: op
            cwd: ops
            build: [make clean, make]
            run: ./demo
            verify: ./check
            needs: lib
            after: [first]
            group: vendor
            timeout: 5m
            build_timeout: auto
            verify_timeout: 1.5
            retries: 2
            xfail: rounds wrongly
            skip: needs TensorFlow
            memory: 2GiB
            batch: no
            card: False
    """)
    assert (suite.name, suite.device, suite.probe) == ("ops", "ascend", "./hello")
    assert (suite.env_script, suite.prepare) == (tmp_path / "set_env.sh", ("make deps",))
    assert suite.fatal_markers == (r"EE\d+",)
    assert suite.nightly == Nightly("30 1 * * mon-fri", "Asia/Shanghai")
    lib, _, op = suite.cases
    assert (lib.cwd, lib.run, lib.run_timeout, lib.build_timeout) == (tmp_path, (), 120, None)
    assert op.cwd == tmp_path / "ops"
    assert op.build == (Step("build", "make clean"), Step("build", "make"))
    assert (op.run, op.verify) == ((Step("run", "./demo"),), (Step("verify", "./check"),))
    assert (op.needs, op.after, op.group) == (("lib",), ("first",), "vendor")
    assert (op.run_timeout, op.build_timeout, op.verify_timeout) == (300, "auto", 1.5)
    assert (op.retries, op.xfail, op.skip) == (2, "rounds wrongly", "needs TensorFlow")
    assert (op.memory_bytes, op.batch, op.uses_card) == (2 * 2**30, False, False)


@pytest.mark.parametrize("text", ["no", "1.10", "007", "null", "1e3", "2026-01-02", "12:30", "~"])
def test_a_scalar_stays_as_it_was_typed(load, text):
    first, second = load(f"""
        cases:
          - name: {text}
            run: x
          - name: m
            run: x
            needs:
              - {text}
            env:
              A: {text}
            matrix:
              v:
                - {text}
    """).cases
    assert (first.name, second.name, second.needs) == (text, f"m[v={text}]", (text,))
    assert second.env == {"A": text, "v": text}


def test_a_case_overrides_defaults_and_merges_their_env(load):
    plain, own = load("""
        defaults: {build: make, timeout: 10, env: {A: 1, B: 2}, retries: 1.0}
        cases:
          - {name: plain}
          - {name: own, build: null, run: x, timeout: none, env: {B: 3}, retries: 0, skip: false}
    """).cases
    assert (plain.build, plain.run_timeout, plain.retries) == ((Step("build", "make"),), 10, 1)
    assert (own.build, own.run_timeout, own.retries, own.skip) == ((), None, 0, None)
    assert (plain.env, own.env) == ({"A": "1", "B": "2"}, {"A": "1", "B": "3"})


def test_an_edge_to_a_matrix_means_all_its_cases_and_one_to_a_case_only_that(load):
    *members, every, one = load("""
        cases:
          - {name: mm, run: x, matrix: {dtype: [fp16, fp32], N: [1, 2]}}
          - {name: every, run: x, needs: [mm, "mm[dtype=fp16,N=1]"]}
          - {name: one, run: x, after: "mm[dtype=fp32,N=1]"}
    """).cases
    names = tuple(f"mm[dtype={d},N={n}]" for d in ("fp16", "fp32") for n in (1, 2))
    assert tuple(case.name for case in members) == every.needs == names
    assert (members[1].family, members[1].env) == ("mm", {"dtype": "fp16", "N": "2"})
    assert one.after == (names[2],)


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(load):
    (case,) = load("""
        x-a: &a {build: a, run: a}
        x-b: &b {run: b, verify: b}
        cases:
          - {build: own, <<: [*a, *b], name: c}
    """).cases
    assert [step.command for step in case.build + case.run + case.verify] == ["own", "a", "b"]


PLAIN = "name: é\ncases:\n  - name: 算子\n    run: |\n      a\n      b\n"


@pytest.mark.parametrize(
    "source",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        f"# title\n---\n\n{PLAIN}defaults:\n---\n".encode(),
        json.dumps(yaml.safe_load(PLAIN), indent="\t").encode(),
        json.dumps(yaml.safe_load(PLAIN), separators=(",", ":")).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blanks", "json-tabs", "json-compact"],
)
def test_the_way_a_file_is_saved_makes_no_difference(load, source):
    assert load(source) == load(PLAIN)


def test_the_pure_python_parser_reads_the_same(load, monkeypatch):
    expected = load(PLAIN + "    build:\n")
    monkeypatch.setattr(document, "_LOADER", yaml.BaseLoader)
    assert load(PLAIN + "    build:\n") == expected


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])))
def test_any_printable_name_survives_json(load, text):
    name = f"[b]../\\ud83d\\ude00😀{text}"
    assert load(json.dumps({"cases": [{"name": name, "run": "x"}]})).cases[0].name == name


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        ("verfy: x", 6, 'case "b" has the unknown key "verfy". Did you mean "verify"?'),
        ("Timeout: 5", 6, 'Did you mean "timeout"?'),
        ("device: cuda", 6, "It belongs at the top level."),
        ("run: y", 6, '"run" is repeated; it is first on line 5'),
        ("needs:\n  - libkernels\n  - libkernel", 8, 'Did you mean "libkernels"?'),
        ("after: zzz", 6, 'runs after "zzz", which is not in the suite'),
        ("needs: b", 6, 'waits for itself: "b" -> "b"'),
        ("cwd: opps", 6, 'is not a folder. Did you mean "ops"?'),
        ("timeout: soon", 6, '"soon" is not a duration'),
        ("timeout: 0", 6, "above 0"),
        ("timeout:", 6, "is empty"),
        ("memory: 2", 6, "Write 2MiB or 2GiB"),
        ("retries: -1", 6, "from 0 to 100"),
        ("card: maybe", 6, "neither true nor false"),
        ("skip: true", 6, "write the reason"),
        ("env: [A=1]", 6, "expected a mapping"),
        ("env:\n  A: 1\n  my-var: 2", 8, '"my-var": cannot name a shell variable'),
        ("matrix: {n: []}", 6, "has no values"),
        ("matrix: {n: [1, 1]}", 6, 'makes "b[n=1]" twice'),
        ("matrix: {n: [[1, 2]]}", 6, "expected text, found a list"),
        ('group: "a\\nb"', 6, "unprintable"),
        ('verify: "a\\0"', 6, "NUL"),
        ("verify: ! grep error log", 6, "Quote the value"),
        ("verify: echo a: b", 6, "quote any value"),
        ("verify:\n  - a\n  - echo a: b", 8, "expected text, found a mapping"),
        ("verify: *nothing", 6, "refers to no anchor"),
        ("verify: &self [*self]", 6, "refers to no anchor"),
    ],
)
def test_a_fault_in_a_case_is_shown_at_its_line(refusal, tmp_path, lines, line, words):
    (tmp_path / "ops").mkdir()
    start = "cases:\n  - name: libkernels\n    build: make\n  - name: b\n    run: x\n"
    message = refusal(start + "".join(f"    {text}\n" for text in lines.split("\n")))
    assert message.startswith(f"npuflow.yaml:{line}: ")
    assert words in message


CASE = "cases: [{name: a, run: x}]\n"


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("", 1, "not a suite"),
        ("name: a\ncases: []", 2, "needs a list of cases"),
        ("name: a\ncase: [{name: a, run: x}]", 2, 'Did you mean "cases"?'),
        ("cases:\n- a", 2, "a case must be a mapping"),
        ("cases:\n- run: x", 2, 'a case has no "name"'),
        ("cases:\n- name: a", 2, "does nothing"),
        ("cases:\n- {name: a, run: x}\n- {name: a, run: y}", 3, "of the case on line 2"),
        ("cases:\n\t- name: a", 2, "not tabs"),
        ("name:\N{NO-BREAK SPACE}a\n" + CASE, 2, "no-break space"),
        (f"```yaml\n{CASE}```", 1, "Markdown fence"),
        (CASE + "version: 3\nnovelty: 1", 2, "Upgrade npuflow"),
        (CASE + "defaults: {needs: a}", 2, "It belongs in a case."),
        (CASE + "defaults: {cwd: gone}", 2, "is not a folder"),
        (CASE + "device: cudaa", 2, 'Did you mean "cuda"?'),
        (CASE + "fatal_markers: ['(']", 2, "not a regular expression"),
        (CASE + "fatal_markers: ['a|']", 2, "matches empty output"),
        (CASE + "nightly: {cron: '02:00'}", 2, "five fields"),
        (CASE + "nightly: {cron: '99 2 * * *'}", 2, 'the minute "99"'),
        (CASE + "nightly: {cron: '0 2 31 apr *'}", 2, "never comes"),
        (CASE + "tags: a", 2, "belongs in a case"),
        ("cases: [{name: a, run: x, cards: 1.5}]", 1, "not a number of cards"),
        ("cases: [{name: a, run: x, cards: 2, card: no}]", 1, 'Keep "cards" only'),
        ("cases: [{name: a, run: x, tags: 'comm, slow'}]", 1, "not one word"),
        ("cases: [{name: a, run: x, matrix: {n: [1, 2]}, exclude: {n: 3}}]", 1, "matrix lacks"),
        ("cases: [{name: a, run: x, matrix: {n: [1]}, exclude: {n: 1}}]", 1, "every combination"),
        ("cases: [{name: a, run: x, metrics: {t: {better: lower, tolerance: 5}}}]", 1, "5% or"),
        ("cases: [{name: a, run: x, pytest: {}}]", 1, 'both "pytest" and "run"'),
        ("cases: [{name: a, pytest: {arg: x}}]", 1, 'Did you mean "args"'),
        ("cases: [{name: a, pytest: , overrides: [{cards: 2}]}]", 1, "names no tests"),
        (CASE + "nightly: {timezone: Asia/Shangai}", 2, '"Asia/Shanghai"'),
        (CASE + "---\n" + CASE, 3, "second YAML document"),
        (CASE.encode() + b"name: caf\xe9\n", 2, "UTF-8"),
    ],
)
def test_a_fault_in_the_file_is_shown_at_its_line(refusal, source, line, words):
    message = refusal(source)
    assert message.startswith(f"npuflow.yaml:{line}: ")
    assert words in message


def test_a_cycle_through_both_kinds_of_edge_is_named_in_order(refusal):
    message = refusal("""
        cases:
          - {name: a, run: x, after: b, matrix: {n: [1, 2]}}
          - {name: b, run: x, needs: c}
          - {name: c, run: x, needs: "a[n=2]"}
    """)
    assert message.startswith('npuflow.yaml:2: case "a" waits for itself: "a" -> "b" -> "c" -> "a"')


def test_a_chain_longer_than_the_stack_loads(load):
    cases = [{"name": f"c{i}", "run": "x", "needs": [f"c{i + 1}"]} for i in range(3000)]
    assert len(load(json.dumps({"cases": [*cases, {"name": "c3000", "run": "x"}]})).cases) == 3001


def test_prepare_may_create_a_cwd(load, tmp_path):
    suite = load("prepare: mkdir made\ncases: [{name: a, cwd: made, run: x}]")
    assert suite.cases[0].cwd == tmp_path / "made"


def test_a_glob_makes_a_case_of_each_file_that_bash_finds(load, tmp_path):
    names = ["a.py", "sub/deep/b c.py", "$(touch x).py", "[1].py", "数.py", "-n.py", "notes.txt"]
    for name in [*names, ".hidden.py", ".venv/lib.py", "folder.py/readme"]:
        (tmp_path / "my [ex]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my [ex]" / name).touch()
    (tmp_path / "my [ex]/sub/loop").symlink_to("..")
    suite = load("""
        cases:
          - {name: ex, cwd: "my [ex]", run: x, matrix: {script: {glob: "**/*.py"}}}
          - name: some
            run: x
            matrix: {script: {glob: ["*/.venv/*", "*/sub/**"]}, n: [1, 2]}
            exclude: {n: 2}
    """)
    listing = 'cd my*; for f in **/*.py; do [[ -d $f || $f == *loop/* ]] || echo "$f"; done'
    found = subprocess.check_output(["bash", "-O", "globstar", "-c", listing], cwd=tmp_path)
    *scripts, hidden, deep = suite.cases
    values = [case.env["script"].removeprefix("./") for case in scripts]
    assert values == sorted(found.decode().splitlines())
    assert {"ex[script=./-n.py]", "ex[script=$(touch x).py]"} < {case.id for case in scripts}
    assert scripts[-1].definition.file == "my [ex]/数.py"
    assert hidden.id == "some[script=my [ex]/.venv/lib.py,n=1]"
    assert deep.env["script"] == "my [ex]/sub/deep/b c.py"


@pytest.mark.parametrize(
    ("axis", "words"),
    [
        ("{glob: ['*.yaml', '*.pyy']}", '"*.pyy" matches no file'),
        ("{glob: .}", "matches no file"),
        ("{glob: '**.py'}", "between slashes"),
        ("{glob: '*.sh'}", "'a\\nb.sh' holds the unprintable"),
        ("{globs: '*'}", "or files as in"),
    ],
)
def test_a_bad_glob_is_refused_at_its_line(refusal, tmp_path, axis, words):
    (tmp_path / "a\nb.sh").touch()
    message = refusal(f"cases:\n- name: a\n  run: x\n  matrix:\n    script: {axis}")
    assert message.startswith("npuflow.yaml:5: ") and words in message


def _bomb(leaf, template):
    levels = (f"x-{i}: &a{i} " + template % ", ".join([f"*a{i - 1}"] * 9) for i in range(1, 30))
    return "\n".join([f"x-0: &a0 {leaf}", *levels, CASE])


def _matrix(name, axes, size, **more):
    matrix = {f"k{axis}": list(range(size)) for axis in range(axes)}
    return {"name": name, "run": "x", "matrix": matrix, **more}


OVERSIZE = {
    "aliases": (_bomb("a", "[%s]"), "30,000,000 values"),
    "merges": (_bomb("{k: v}", "{<<: [%s]}"), "30,000,000 values"),
    "text": (_bomb("a" * 100_000, "[%s]"), "1024 MiB of text"),
    "nesting": ("cases: " + "[" * 100_000, "20 levels"),
    "list": ("cases: [" + "a," * 1_001, "1,000 items"),
    "matrix": ({"cases": [_matrix("a", 30, 10)]}, "1,000,000 cases"),
    "matrices": ({"cases": [_matrix(name, 2, 600) for name in "abc"]}, "1,000,000 cases"),
    "edges": ({"cases": [_matrix("a", 2, 40), _matrix("b", 2, 40, needs="a")]}, "2,000,000 edges"),
    "env": (
        {"defaults": {"env": {f"V{i}": "" for i in range(400)}}, "cases": [_matrix("a", 2, 300)]},
        "30,000,000 values",
    ),
}


@pytest.mark.parametrize("kind", OVERSIZE)
def test_a_suite_past_a_limit_is_refused(refusal, kind, monkeypatch):
    monkeypatch.setattr(document, "MAX_CASES", 1_000)  # a million take seconds to parse
    source, limit = OVERSIZE[kind]
    assert f"limit of {limit}" in refusal(source if isinstance(source, str) else json.dumps(source))


def test_an_oversize_file_is_refused_unparsed(tmp_path):
    with (tmp_path / "npuflow.yaml").open("wb") as file:
        file.truncate(128 * 2**20 + 1)
    with pytest.raises(InputError, match="limit of 128 MiB"):
        load_suite(tmp_path)


def test_a_suite_is_located_without_being_read(tmp_path, monkeypatch):
    (tmp_path / "npuflow.yml").write_text("[")
    monkeypatch.chdir(tmp_path)
    here = Path()
    assert locate_suite(here) == locate_suite(here / "npuflow.yml") == tmp_path / "npuflow.yml"


def test_a_path_that_names_no_single_suite_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        locate_suite(tmp_path / "gone")
    with pytest.raises(InputError, match="holds neither"):
        locate_suite(tmp_path)
    (tmp_path / "npuflow.yml").touch()
    (tmp_path / "npuflow.yaml").touch()
    with pytest.raises(InputError, match="Name the one"):
        locate_suite(tmp_path)
