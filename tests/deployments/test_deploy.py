import os
import subprocess
from pathlib import Path

import pytest
from commands import NPUFLOW, npuflow, write_suite

from npuflow.deployments.options import DeployOptions
from npuflow.deployments.standard import standard_deployments
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError

pytestmark = pytest.mark.slow

CASES = [{"name": "a", "run": "true"}]


def test_deploy_can_be_repeated_and_leaves_another_suite_alone(server, tmp_path):
    def read(name):
        return server.call("GET", f"/deployments/name/npuflow/{name}")

    write_suite(tmp_path / "ops", CASES, nightly={"cron": "30 1 * * *", "timezone": "Asia/Tokyo"})
    write_suite(tmp_path / "other", CASES)
    flags = ("--name", "twice", "--pool", "twice", "--cards", "41")
    first = npuflow("deploy", "ops", *flags, "--results", "out", cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    assert "prefect worker start --pool twice" in first.stdout
    assert server.limit(41)["limit"] == 1
    nightly = read("twice-nightly")
    assert nightly["parameters"]["results"] == str(tmp_path / "out")
    (schedule,) = nightly["schedules"]
    assert schedule["schedule"].items() >= {"cron": "30 1 * * *", "timezone": "Asia/Tokyo"}.items()

    path = f"/deployments/{nightly['id']}/schedules/{schedule['id']}"
    server.call("PATCH", path, {"active": False})
    server.call("PATCH", f"/deployments/{nightly['id']}", {"concurrency_limit": 2})
    (profiles := tmp_path / "profiles.toml").write_bytes(b"# caf\xe9\n")
    broken = os.environ | {"PREFECT_PROFILES_PATH": str(profiles)}
    second = npuflow("deploy", tmp_path / "ops", *flags, "--cron", "0 3 * * *", env=broken)
    assert second.returncode == 0 and f"{profiles} cannot be read" in second.stderr, second.stderr
    again = read("twice-nightly")
    assert (again["id"], again["global_concurrency_limit"]["limit"]) == (nightly["id"], 2)
    assert [(s["schedule"]["cron"], s["active"]) for s in again["schedules"]] == [
        ("0 3 * * *", False)
    ]

    refused = npuflow("deploy", tmp_path / "other", *flags)
    assert refused.returncode == 2
    assert "belongs to another suite" in refused.stderr and "--name" in refused.stderr
    assert read("twice-on-demand")["parameters"]["suite"] == str(tmp_path / "ops" / "npuflow.yaml")

    root = Path(__file__).parents[2]
    server.call("POST", "/work_pools/", {"name": "npuflow", "type": "process"})
    plain = [Path(NPUFLOW).with_name("prefect"), "--no-prompt", "deploy", "--all"]
    done = subprocess.run(plain, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind in ("on-demand", "nightly", "pre-merge"):
        ours, theirs = read(f"twice-{kind}"), read(kind)
        server.call("DELETE", f"/deployments/{theirs['id']}")
        assert theirs["parameters"]["suite"] == str(root.resolve() / "examples" / "kernels")
        assert theirs["parameters"].get("priority", 0) == ours["parameters"]["priority"]
        for key in ("entrypoint", "enforce_parameter_schema", "concurrency_options"):
            assert theirs[key] == ours[key]
        for name, field in ours["parameter_openapi_schema"]["properties"].items():
            assert theirs["parameter_openapi_schema"]["properties"][name].items() >= field.items()


def test_the_nightly_is_at_two_in_the_hosts_zone(tmp_path, monkeypatch):
    monkeypatch.setattr("npuflow.deployments.standard.get_localzone_name", lambda: "Asia/Shanghai")
    write_suite(tmp_path, CASES)
    standard = standard_deployments(tmp_path, RunOptions(), DeployOptions(), print)
    schedule = standard.deployments["nightly"].schedule
    assert (schedule.cron, schedule.timezone) == ("0 2 * * *", "Asia/Shanghai")


@pytest.mark.parametrize(
    ("options", "deploying", "words"),
    [
        ({}, {"cron": "02:00"}, "--cron"),
        ({}, {"cron": "0 2 30 2 *"}, "names no time"),
        ({}, {"timezone": "Asia/Shangai"}, '"Asia/Shanghai"'),
        ({}, {"name": "a/b"}, "--name"),
        ({}, {"ref": "main"}, "needs a git checkout"),
        ({"priority": 1000}, {}, "--priority"),
        ({"filter": ["nothing"]}, {}, "nothing"),
    ],
)
def test_bad_defaults_are_refused_now_and_not_at_night(tmp_path, options, deploying, words):
    write_suite(tmp_path, CASES)
    with pytest.raises(InputError, match=words):
        standard_deployments(tmp_path, RunOptions(**options), DeployOptions(**deploying), print)
