import json
import subprocess

import pytest

from npuflow.sources.presmoke import special_cases
from npuflow.sources.presmoke.options import TreeOptions
from npuflow.sources.presmoke.source import CASES
from npuflow.sources.presmoke.tree import MANIFEST, read_presmoke_tree
from npuflow.suites.case import Variant
from npuflow.suites.errors import InputError
from npuflow.suites.fingerprint import is_fingerprint_of, suite_fingerprint
from npuflow.suites.selection import select, split_skipped

CUSTOM_OPS = {name.rpartition("/")[2]: name for name in special_cases.GROUPS}


def tree(root, names, manifest=None):
    for name in names:
        (root / CASES / name).mkdir(parents=True, exist_ok=True)
        (root / CASES / name / "run.sh").write_text('echo "$1"')
    if manifest is not None:
        (root / MANIFEST).parent.mkdir(parents=True)
        (root / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8-sig")
    return root


def load(root, arch="dav-2201", make_jobs=1, runs=True, **options):
    return read_presmoke_tree(
        root, TreeOptions(arch=arch, make_jobs=make_jobs, **options), runs=runs
    )


def leaves(ids):
    return {case_id.split(" [")[0].rpartition("/")[2] for case_id in ids}


def test_a_case_calls_its_script_four_times_whatever_its_path(tmp_path, monkeypatch):
    monkeypatch.delenv("CMAKE_BUILD_PARALLEL_LEVEL", raising=False)
    root = tree(tmp_path / "it's $here", ["a/b c"], [{"case": "a/b c", "source_case": "a/src"}])
    monkeypatch.setenv("PRESMOKE_SHARED_STATE_DIR", str(tmp_path))
    suite = load(root, make_jobs=3, werror=True)
    (case,) = suite.cases
    steps = case.build + case.run + case.verify + case.cleanup
    said = [subprocess.check_output(s.command, shell=True, text=True).strip() for s in steps]
    assert said == [step.kind for step in steps] == ["clean", "build", "run", "verify", "clean"]
    assert (case.variant, case.cwd) == (Variant("dav-2201", "npu"), root / "examples/a/src")
    assert (suite.name, suite.device) == ("presmoke", None)
    assert case.env == {
        "PRESMOKE_PROJECT_ROOT": str(root),
        "PRESMOKE_ARCH": "dav-2201",
        "PRESMOKE_MODE": "npu",
        "PRESMOKE_MAKE_JOBS": "3",
        "CMAKE_BUILD_PARALLEL_LEVEL": "3",
        "PRESMOKE_WERROR": "1",
        "PRESMOKE_STATE_DIR": str(tmp_path),
    }
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "9")
    assert "CMAKE_BUILD_PARALLEL_LEVEL" not in load(root).cases[0].env


def test_each_mode_has_its_own_pool_and_limit(tmp_path):
    cases = load(tree(tmp_path, ["a"]), modes="npu,cpu,sim,npu").cases
    assert [(c.uses_card, c.run_timeout) for c in cases] == [(1, 120), (0, 300), (0, None)]


def test_artifacts_are_kept_on_request_and_when_only_building(tmp_path):
    root = tree(tmp_path, ["a"])
    (built,) = load(root, runs=False).cases
    assert built.run == built.verify == built.cleanup == ()
    assert load(root, keep_artifacts=True).cases[0].cleanup == ()


def test_the_manifest_skips_some_cases_and_leaves_others_out(tmp_path):
    manifest = [
        {"case": "arch", "supported_archs": ["dav-3510"], "skip": True},
        {"case": "doubt", "confidence": "low", "skip_archs": ["dav-2201"], "skip_modes": None},
        {"case": "mode", "supported_modes": ["sim"]},
        {"case": "modes", "skip_modes": ["npu"], "supported_modes": ["sim"]},
        {"case": "skip", "skip": True},
    ]
    suite = load(tree(tmp_path, ["unlisted", *(entry["case"] for entry in manifest)], manifest))
    assert [(case.name, case.skip) for case in suite.cases] == [
        ("doubt", None),
        ("modes", "Mode npu in skip_modes"),
        ("skip", "explicit skip"),
        ("unlisted", None),
    ]
    assert [(s.example, s.severity) for s in suite.suggestions] == [
        (entry["case"], "warn" if entry["case"] == "doubt" else "info") for entry in manifest
    ]


@pytest.mark.parametrize(
    ("manifest", "settings", "cause"),
    [
        (None, {"modes": "npuu"}, 'Did you mean "npu"'),
        (None, {"modes": ""}, "Unknown mode"),
        (None, {"arch": "910b"}, "Use one of dav-2201, dav-3510"),
        ({}, {}, "must be a JSON list"),
        ([{"case": "a", "skip_modes": "npu"}], {}, "entry 1, skip_modes"),
        ([{"case": "a"}, {"case": "a", "skip": True}], {}, 'entry 2 repeats "a"'),
    ],
)
def test_bad_settings_and_manifests_are_refused(tmp_path, manifest, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(tree(tmp_path, ["a"], manifest), **settings)


def test_custom_op_edges_join_only_cases_that_run_in_the_same_mode(tmp_path):
    skipped = [{"case": CUSTOM_OPS["custom_op_static_lib"], "skip_modes": ["cpu"]}]
    root = tree(tmp_path, CUSTOM_OPS.values(), skipped)
    cases = load(root, modes="npu,cpu").cases
    find = {(*leaves([case.id]), case.variant.mode): case for case in cases}
    assert find["custom_op", "npu"].needs == (find["custom_op_static_lib", "npu"].id,)
    assert find["custom_op", "cpu"].needs == ()
    assert find["onnx_plugin", "cpu"].needs == (find["custom_op", "cpu"].id,)
    others = CUSTOM_OPS.keys() - {"parallel_ops_package"}
    assert leaves(find["parallel_ops_package", "npu"].after) == others
    assert {case.group for case in cases if case.uses_card} == {"custom_op"}
    assert not any(case.needs for case in load(root, runs=False).cases)


def test_filters_see_the_name_and_not_the_checkout_and_pull_nothing_in(tmp_path, monkeypatch):
    suite = load(tree(tmp_path / "scratch", ["x/add", "y/add", "y/madd", *CUSTOM_OPS.values()]))
    assert [c.name for c in select(suite, exact_filter=["add", "gone"]).cases] == ["x/add", "y/add"]
    assert select(suite, exclude=["scratch"]).cases == suite.cases
    (alone,) = select(suite, filter=["onnx"]).cases
    assert (alone.needs, alone.skip) == ((), None)


def test_the_fingerprint_is_the_same_in_another_checkout_on_another_host(tmp_path, monkeypatch):
    here, there = tree(tmp_path / "a", ["c"]), tree(tmp_path / "it's b", ["c"])
    expected = suite_fingerprint(load(here))
    monkeypatch.setenv("PRESMOKE_SHARED_STATE_DIR", str(tmp_path))
    assert suite_fingerprint(load(there, make_jobs=9)) == expected
    assert suite_fingerprint(load(here, werror=True)) != expected


@pytest.mark.parametrize("arch", ["dav-2201", "dav-3510"])
def test_the_real_manifest_gives_the_cases_that_presmoke_plans(tmp_path, shared_data, arch):
    manifest = json.loads((shared_data / "presmoke/case_runner_manifest.json").read_text())
    suite = load(tree(tmp_path, [entry["case"] for entry in manifest], manifest), arch)
    planned = (shared_data / f"presmoke/expected/fixed_order_{arch}_npu.txt").read_text().split()
    assert sorted(case.name for case in split_skipped(suite.cases)[0]) == sorted(planned)
    assert special_cases.GROUPS.keys() <= {case.name for case in suite.cases}


def test_a_tree_has_the_fingerprint_that_the_first_release_gave_it(tmp_path):
    suite = load(tree(tmp_path, [*CUSTOM_OPS.values(), *special_cases.BUILD_USES_CARD]))
    assert is_fingerprint_of(
        suite, "f607c554ef0129b4b704ba2e068583448d2b763b37d14bf4ec1d403c5b239bae"
    )


def test_a_case_whose_name_no_report_could_hold_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not UTF-8"):
        load(tree(tmp_path, ["bad\udcff"]))
