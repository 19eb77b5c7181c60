import os

import pytest

from npuflow.sources.presmoke import host


@pytest.mark.parametrize(
    ("installed", "variables", "chosen"),
    [
        (["cann"], {}, "cann"),
        (["cann", "ascend-toolkit/latest"], {}, "ascend-toolkit/latest"),
        (["ascend-toolkit"], {}, "ascend-toolkit"),
        (["cann", "mine"], {"ASCEND_HOME_PATH": "mine"}, "mine"),
        (["mine", "named"], {"ASCEND_HOME_PATH": "mine", "ASCEND_HOME_DIR": "named"}, "named"),
    ],
)
def test_cann_is_found_where_it_is_installed(tmp_path, monkeypatch, installed, variables, chosen):
    for name in installed:
        (tmp_path / name / "opp").mkdir(parents=True)
        (tmp_path / name / "set_env.sh").touch()
    monkeypatch.setattr(host, "INSTALL_FOLDER", tmp_path)
    monkeypatch.setattr(os, "environ", {k: str(tmp_path / v) for k, v in variables.items()})
    assert host.cann_script() == tmp_path / chosen / "set_env.sh"
    assert f"{tmp_path / chosen}/opp/vendors" in host.emptying_vendors(os.environ)[0]


def test_opp_is_under_ascend_home_path_though_no_script_is_there(tmp_path, monkeypatch):
    (tmp_path / "mine" / "opp").mkdir(parents=True)
    monkeypatch.setattr(host, "INSTALL_FOLDER", tmp_path)
    monkeypatch.setattr(os, "environ", {"ASCEND_HOME_PATH": str(tmp_path / "mine")})
    assert f"{tmp_path}/mine/opp/vendors" in host.emptying_vendors(os.environ)[0]
