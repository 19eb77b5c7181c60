"""A presmoke tree whose cases are short scripts, on a host with fake cards and a fake CANN."""

import csv
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

from commands import npuflow
from fake_smi import FakeSmi

from npuflow.sources.presmoke import special_cases
from npuflow.sources.presmoke.source import CASES
from npuflow.sources.presmoke.tree import MANIFEST

CUSTOM_OPS = {name.rpartition("/")[2]: name for name in special_cases.GROUPS}

_INHERITED = ("PATH", "NPU_CARD_DEV_GLOB", "NPUFLOW_", "PREFECT_", "DO_NOT_TRACK", "LANG")
_SCRIPT = """card=${{NPUFLOW_CARD:+$ASCEND_RT_VISIBLE_DEVICES}}
note() {{ echo "$1|$2|$card|$NPUFLOW_CASE" >> {trace}; }}
note start $1
trap "note end $1" EXIT
case $1 in
{steps}
esac
"""


class Checkout:
    """`cases` gives, for each name, the commands of any of clean, build, run and verify."""

    def __init__(self, folder, cases, manifest=None, cards=1):
        self.root, self.out, self.cann = folder / "checkout", folder / "out", folder / "cann"
        self.smi = FakeSmi(folder / "smi", cards)
        self._trace = folder / "trace"
        self._trace.touch()
        sources = {entry["case"]: entry.get("source_case") for entry in manifest or ()}
        for name, steps in cases.items():
            (self.root / "examples" / (sources.get(name) or name)).mkdir(
                parents=True, exist_ok=True
            )
            self.set_case(name, **steps)
        if manifest:
            self.write(MANIFEST, json.dumps(manifest))
        self.cann.mkdir()
        (self.cann / "set_env.sh").write_text("export FROM_CANN=yes\n")

    def set_case(self, name, **steps):
        branches = "\n".join(f"{step})\n{command}\n;;" for step, command in steps.items())
        script = _SCRIPT.format(trace=shlex.quote(str(self._trace)), steps=branches)
        self.write(CASES / name / "run.sh", script)

    def write(self, relative, text):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def environ(self, **variables):
        """Little is inherited, since presmoke's variables have names as common as ARCH."""
        kept = {k: v for k, v in self.smi.environ().items() if k.startswith(_INHERITED)}
        ours = {"OUT_ROOT": self.out, "ASCEND_HOME_DIR": self.cann, "JOBS": 2, **variables}
        return kept | {name: str(value) for name, value in ours.items()}

    def presmoke(self, *args, **variables):
        env = self.environ(**variables)
        done = npuflow("presmoke", "--no-prefect", *args, env=env, cwd=self.root)
        assert_closing_line(done.returncode, done.stdout, done.stderr)
        return done

    @property
    def trace(self):
        """(start or end, step, visible cards, case), in the order in which they happened."""
        return [tuple(line.split("|", 3)) for line in self._trace.read_text().splitlines()]

    def report(self, folder="full_card0"):
        return json.loads((self.out / folder / "results" / "report.json").read_text())

    def table(self, name="ALL_CASE_TIMINGS.tsv"):
        with (self.out / name).open(newline="") as file:
            return {row["example"]: row for row in csv.DictReader(file, delimiter="\t")}

    @property
    def junit(self):
        return ElementTree.parse(self.out / "junit.xml").getroot()

    @property
    def effective_rc(self):
        return int((self.out / "effective_rc.txt").read_text())


def last_line(log):
    return Path(log).read_text().splitlines()[-1]


def assert_closing_line(exit_code, stdout, stderr):
    assert "Traceback" not in stderr, stderr
    assert (stdout + stderr).count("execute samples") == 1, stdout + stderr
    if exit_code:
        assert stderr.endswith("execute samples failed\n")
    else:
        assert stdout.endswith("execute samples success\n")
