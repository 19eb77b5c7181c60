"""Small pytest suites made from a seed, and a comparison of npuflow with pytest on each.

    differences = compare(seed, folder, python, environ, plugins)

The reference is `python -m pytest`, with xdist if the suite has `-n`. The cards are those of a fake
`nvidia-smi`, and a stand-in for torch counts the visible ones.
"""

import json
import random
import re
import shutil
import subprocess
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from commands import NPUFLOW
from fake_smi import FakeSmi

TORCH = """
import os

class cuda:
    def device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return CARDS if visible is None else len(visible.replace(",", " ").split())

    def set_device(index):
        if index >= cuda.device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
"""
KERNELS = """
import torch

def cards(): return torch.cuda.device_count()

def add(a, b):
    return a + b

def rare(a):
    a += 1
    a *= 2
    return a
"""
HEAD = """
import os, sys, unittest, warnings
import pytest, kernels, torch
state = []
"""


@dataclass(frozen=True)
class Part:
    """`NAME` in its text becomes a new name, and `OK` mostly True."""

    text: str
    plugin: str = ""
    is_serial: bool = False
    """Whether xdist's own result would depend on chance."""


TESTS = [
    Part("def test_NAME(): assert kernels.add(1, 2) == 3 and OK"),
    Part("def test_NAME(): assert kernels.rare(1)"),
    Part("def test_NAME():\n    if not OK: raise NotImplementedError('no such kernel')"),
    Part("def test_NAME(): print('out'); print('err', file=sys.stderr); assert OK"),
    Part("def test_NAME(): warnings.warn('old NAME')"),
    Part("def test_NAME(): pytest.skip('no bf16')"),
    Part("def test_NAME(): pytest.xfail('no fp8')"),
    Part("@pytest.mark.skip\ndef test_NAME(): assert False"),
    Part("@pytest.mark.skipif('sys.platform == \"linux\"')\ndef test_NAME(): assert False"),
    Part("@pytest.mark.xfail\ndef test_NAME(): assert OK"),
    Part("@pytest.mark.xfail(strict=True)\ndef test_NAME(): assert not OK"),
    Part("@pytest.mark.xfail(raises=KeyError)\ndef test_NAME(): {}[0] if OK else 1 / 0"),
    Part("@pytest.mark.slow\ndef test_NAME(tmp_path): (tmp_path / 'a').touch(); assert OK"),
    Part("def test_NAME(record_property): record_property('tflops', 9)"),
    Part("def test_NAME(dtype): assert dtype != 'int8' or OK"),
    Part("def test_NAME(device): assert OK"),
    Part("def test_NAME(monkeypatch, tmp_path, capsys): monkeypatch.chdir(tmp_path)"),
    Part("""
        @pytest.mark.parametrize("m", [1, 1.5, "a b"])
        @pytest.mark.parametrize("n", [(1, 2), pytest.param(0, marks=pytest.mark.skip)])
        def test_NAME(m, n): assert m != 1 or OK"""),
    Part("@pytest.mark.parametrize('n', [])\ndef test_NAME(n): pass"),
    Part("@pytest.mark.parametrize('n', [1, 1])\ndef test_NAME(n): assert OK"),
    Part("@pytest.mark.parametrize('n', set('abc'))\ndef test_NAME(n): assert OK", is_serial=True),
    Part(
        "@pytest.mark.parametrize('f', [kernels.add], ids=str)\ndef test_NAME(f): assert OK",
        is_serial=True,
    ),
    Part("""
        @pytest.fixture
        def NAME():
            assert OK
            yield
            assert OK
        def test_NAME(NAME): assert OK"""),
    Part(
        """
        @pytest.fixture(scope="module", params=[1, 2])
        def NAME():
            yield
            assert OK
        def test_NAME_a(NAME): pass
        def test_NAME_b(NAME): pass""",
        is_serial=True,
    ),
    Part(
        "def test_NAME_a(): state.append('NAME')\ndef test_NAME_b(): assert 'NAME' in state",
        is_serial=True,
    ),
    Part("""
        class TestNAME(unittest.TestCase):
            @unittest.expectedFailure
            def test_a(self): assert not OK
            def test_b(self):
                for n in range(2):
                    with self.subTest(n=n): self.assertTrue(n or OK)"""),
    Part("""
        def test_NAME():
            if not (child := os.fork()):
                os._exit(not OK)
            assert os.waitpid(child, 0)[1] == 0"""),
    Part("@pytest.mark.xdist_group('one')\ndef test_NAME(): assert OK", "xdist.plugin"),
    Part("def test_NAME(worker_id, testrun_uid): assert worker_id and OK", "xdist.plugin"),
    Part(
        """
        @pytest.mark.flaky(reruns=1)
        def test_NAME():
            state.append("NAME")
            assert state.count("NAME") > 1 and OK""",
        "pytest_rerunfailures",
    ),
    Part(
        """
        @pytest.mark.dependency()
        def test_NAME_a(): assert OK
        @pytest.mark.dependency(depends=["test_NAME_a"])
        def test_NAME_b(): assert OK""",
        "pytest_dependency",
        is_serial=True,
    ),
    Part(
        """
        @pytest.mark.order(-1)
        def test_NAME_a(): assert os.path.exists("NAME") and OK
        @pytest.mark.order(0)
        def test_NAME_b(): open("NAME", "w").close()""",
        "pytest_order.plugin",
        is_serial=True,
    ),
    Part("@pytest.mark.timeout(300)\ndef test_NAME(): assert OK", "pytest_timeout"),
    # These count the cards.
    Part("""
        @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
        def test_NAME(): assert OK"""),
    Part("""
        @pytest.mark.skipif(torch.cuda.device_count() > 1, reason="one is enough")
        def test_NAME(): assert OK"""),
    Part(
        "@pytest.mark.xfail(torch.cuda.device_count() < 3, reason='')\ndef test_NAME(): assert OK"
    ),
    Part("def test_NAME(two_cards): assert OK"),
    Part("""
        class TestNAME(unittest.TestCase):
            def setUp(self):
                if torch.cuda.device_count() < 2: self.skipTest("alone")
            def test_a(self): assert OK"""),
    Part("""
        @pytest.mark.parametrize("n", range(torch.cuda.device_count()))
        def test_NAME(n): assert not n or OK"""),
    Part("@pytest.mark.parametrize('n', [torch.cuda.device_count()])\ndef test_NAME(n): assert OK"),
    Part("if torch.cuda.device_count() > 1:\n    def test_NAME(): assert OK"),
    Part("if torch.cuda.device_count() == 1:\n    def test_NAME(): assert OK"),
    Part("def test_NAME():\n    for n in range(torch.cuda.device_count()): assert not n or OK"),
    Part("NAME = torch.cuda.device_count()\ndef test_NAME(): assert NAME == 1 or OK"),
    Part("def test_NAME(every_card): assert len(every_card) == 1 or OK"),
    Part("def test_NAME(): assert kernels.cards() == 1 or OK"),
    Part("""
        @pytest.fixture
        def NAME(): assert torch.cuda.device_count() >= 2 or OK, "needs two GPUs"
        def test_NAME(NAME): pass"""),
    Part("def test_NAME(): torch.cuda.set_device(0 if OK else 1)"),
]
FILE_STARTS = [
    "pytest.importorskip('no_such_framework')",
    "if not OK: import no_such_module",
    "if torch.cuda.device_count() < 2: pytest.skip('needs 2 GPUs', allow_module_level=True)",
    "pytestmark = pytest.mark.slow",
    "warnings.warn('on import')",
    'def twice(n):\n    """\n    >>> twice(2) == 4 and OK\n    True\n    """\n    return 2 * n',
]
CONFTEST = """
import os, pytest, torch

@pytest.fixture
def two_cards():
    if torch.cuda.device_count() < 2: pytest.skip("alone")

@pytest.fixture
def every_card():
    count = torch.cuda.device_count()
    return [f"cuda:{n}" for n in range(count)]

@pytest.fixture(scope="session")
def device(): return 0

def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames: metafunc.parametrize("dtype", ["fp16", "int8"])
"""
# A suite has at most one of each list. `LIMIT` becomes a small number.
HOOKS = [
    [
        Part(
            """
            def pytest_collection_modifyitems(items):
                items.sort(key=lambda item: item.path.name, reverse=True)"""
        ),
        Part("""
            def pytest_collection_modifyitems(config, items):
                config.hook.pytest_deselected(items=[i for i in items if "3" in i.name[:8]])
                items[:] = [i for i in items if "3" not in i.name[:8]]"""),
        Part("""
            def pytest_collection_modifyitems(items):
                for item in items:
                    if "slow" in item.keywords and "anchor" not in item.name:
                        item.add_marker(pytest.mark.skip("slow"))"""),
    ],
    [
        Part("""
            @pytest.hookimpl(hookwrapper=True)
            def pytest_runtest_makereport(call):
                report = (yield).get_result()
                if call.excinfo and call.excinfo.errisinstance(NotImplementedError):
                    report.outcome, report.wasxfail = "skipped", "not yet"
            """),
    ],
    [
        Part("""
            def pytest_terminal_summary(terminalreporter):
                with open("made.txt", "w") as file:
                    for report in terminalreporter.stats.get("passed", []):
                        print(report.nodeid, file=file)"""),
        Part(
            """
            def pytest_terminal_summary(terminalreporter):
                with open("made.txt", "w") as file:
                    for kind, reports in terminalreporter.stats.items():
                        for report in reports if kind else (): print(kind, report.nodeid, file=file)
            """,
            is_serial=True,
        ),
        Part(
            """
            def pytest_runtest_logreport(report):
                if report.when == "call":
                    with open(os.path.dirname(__file__) + "/made.txt", "a") as file:
                        print(report.nodeid, file=file)""",
            is_serial=True,
        ),
    ],
    [
        Part(
            """
            ran = []
            def pytest_runtest_call(item): ran.append(item)
            def pytest_sessionfinish(session):
                if len(ran) > LIMIT: session.exitstatus = 1""",
            is_serial=True,
        ),
        Part(
            """
            def pytest_sessionfinish(session):
                if len(session.items) < LIMIT: session.exitstatus = 1""",
            is_serial=True,
        ),
        Part("""
            def pytest_sessionfinish(session):
                stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
                if len(stats.get("passed", [])) < LIMIT: session.exitstatus = 1"""),
        Part(
            """
            ran = []
            def pytest_runtest_teardown(item): ran.append(item.nodeid)
            def pytest_testnodedown(node): ran.extend(node.workeroutput["ran"])
            def pytest_sessionfinish(session):
                if hasattr(session.config, "workerinput"): session.config.workeroutput["ran"] = ran
                elif len(set(ran)) > LIMIT: session.exitstatus = 1""",
            "xdist.plugin",
        ),
        Part(
            """
            @pytest.fixture(scope="session")
            def used():
                yield (names := [])
                judge(names)
            def judge(names): assert len(names) <= LIMIT
            @pytest.fixture(autouse=True)
            def use(used): used.append(1)""",
            is_serial=True,
        ),
        Part(
            """
            def pytest_runtestloop(session):
                for item, following in zip(session.items, [*session.items[1:], None]):
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                return True""",
            is_serial=True,
        ),
    ],
]
OPTIONS = [
    *(Part(text) for text in ("-q", "-v", "-s", "-rA", "--tb=short", "--durations=3")),
    *(Part(text) for text in ("--runxfail", "--doctest-modules", "--import-mode=importlib")),
    *(Part(text) for text in ("-k|not t2_", "-m|not slow or anchor", "-p|no:cacheprovider")),
    Part("-W|error::UserWarning"),
    Part("-o|xfail_strict=true"),
    Part("--max-warnings=1", is_serial=True),
    Part("--cov=kernels|--cov-fail-under=90", "pytest_cov.plugin"),
    Part("--reruns=1", "pytest_rerunfailures"),
]
PARALLEL = ["-n2", "-n|2|--dist=loadfile", "-n3"]
PLUGINS = {part.plugin for part in (*TESTS, *OPTIONS) if part.plugin}


@dataclass
class GeneratedSuite:
    cards: int
    files: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


def generate(seed, plugins):
    chance, numbers = random.Random(seed), iter(range(1000))
    suite = GeneratedSuite(cards=chance.choice((1, 2, 2, 3)))
    is_parallel, used = chance.random() < 0.25, set()
    fault_rate = chance.choice((0, 0, 0.05, 0.3))

    def pick(parts, count):
        fit = [p for p in parts if p.plugin in {"", *plugins} and not (p.is_serial and is_parallel)]
        picked = chance.sample(fit, min(count, len(fit)))
        used.update(part.plugin for part in picked if part.plugin)
        return [written(part.text) for part in picked]

    def written(text):
        text = textwrap.dedent(text).replace("NAME", f"t{next(numbers)}_")
        text = text.replace("LIMIT", str(chance.choice((0, 3, 8, 99))))
        return re.sub(r"\bOK\b", lambda _: str(chance.random() >= fault_rate), text)

    for name in "abcd"[: chance.randint(1, 4)]:
        start = [written(chance.choice(FILE_STARTS))] if chance.random() < 0.25 else []
        folder = chance.choice(("", "", "ops/"))
        parts = [HEAD, *start, *pick(TESTS, chance.randint(1, 5))]
        suite.files[f"{folder}test_{name}.py"] = "\n".join(parts) + "\n"
    # npuflow takes a run in which nothing passes for a mistake.
    suite.files["test_z.py"] = "import pytest\n@pytest.mark.anchor\ndef test_anchor(): pass\n"
    hooks = [text for parts in HOOKS if chance.random() < 0.3 for text in pick(parts, 1)]
    suite.files["conftest.py"] = "\n".join((CONFTEST, *hooks)) + "\n"
    suite.files["kernels.py"] = KERNELS
    suite.files["torch.py"] = f"CARDS = {suite.cards}\n{TORCH}"
    suite.files["pytest.ini"] = "[pytest]\nmarkers =\n  slow\n  anchor\njunit_family = xunit1\n"
    options = pick(OPTIONS, chance.randint(0, 3))
    if is_parallel:
        options.append(chance.choice(PARALLEL))
        used.add("xdist.plugin")
    elif suite.cards == 1 and chance.random() < 0.2 and "runtestloop" not in "".join(hooks):
        options.append("-x")
    suite.arguments = [word for text in options for word in text.split("|")]
    suite.arguments += [word for name in sorted(used) for word in ("-p", name)]
    suite.arguments += ["--junitxml=junit.xml", "--continue-on-collection-errors"]
    return suite


def compare(seed, folder, python, environ, plugins):
    """Run the suite both ways in `folder`. Return the differences, in words."""
    suite, folder = generate(seed, plugins), Path(folder)
    smi = FakeSmi(folder / "smi", suite.cards, device="cuda")
    env = {**environ, "PATH": smi.environ()["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = {name: value for name, value in env.items() if "VISIBLE_DEVICES" not in name}
    for name, text in suite.files.items():
        (folder / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "plain" / name).write_text(text)
    shutil.copytree(folder / "plain", folder / "ours")
    npuflow = [NPUFLOW, "pytest", "--no-prefect", "--python", python, "--results", "../out", "--"]
    seen = {}
    for side, command in (("plain", [python, "-m", "pytest"]), ("ours", npuflow)):
        with (folder / f"{side}.txt").open("w") as output:
            streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
            words = [*command, *suite.arguments]
            rc = subprocess.run(
                words, cwd=folder / side, env=env, timeout=400, **streams
            ).returncode
        seen[side] = {"green": rc == 0, **_junit(folder / side), **_made(folder / side)}
    plain, ours = seen["plain"], seen["ours"]
    plain |= {f"verdict of {name}": _status(own) for name, own in _junit(folder / "plain").items()}
    ours |= _verdicts(folder / "out" / "report.json")
    return [
        f"{name}: pytest has {plain.get(name)}, and npuflow has {ours.get(name)}"
        for name in sorted(plain | ours)
        if plain.get(name) != ours.get(name)
    ]


def _stable(text):
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _junit(folder):
    """By test, the tags and properties of its elements. A teardown's error may be a second one."""
    tests = {}
    file = folder / "junit.xml"
    for case in ElementTree.parse(file).iter("testcase") if file.exists() else ():
        name = _stable(f"{case.get('classname')}.{case.get('name')}".lstrip("."))
        facts = [_stable(f"{each.tag} {each.get('name', '')}".strip()) for each in case.iter()]
        # xdist repeats a file's error for each worker in which its text differs.
        tests[name] = sorted([*tests.get(name, []), *facts] if case.get("classname") else {*facts})
    return tests


def _made(folder):
    file = folder / "made.txt"
    return {"made.txt": sorted(_stable(file.read_text()).splitlines())} if file.exists() else {}


def _status(tags):
    return "FAIL" if {"failure", "error"} & {*tags} else "SKIP" if "skipped" in tags else "PASS"


def _verdicts(report):
    verdicts = {}
    for result in json.loads(report.read_text())["results"] if report.exists() else ():
        file, _, inner = result["example"].partition("::")
        name = f"{file.removesuffix('.py').replace('/', '.')}.{inner.replace('::', '.')}"
        if result["outcome"] != "not_run":
            verdicts[f"verdict of {name.rstrip('.')}"] = result["status"]
    return verdicts
