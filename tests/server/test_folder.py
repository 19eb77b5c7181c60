import os

import pytest

from npuflow.records.home import home
from npuflow.server.folder import made_server_folder, moved_folder_notice
from npuflow.suites.errors import MachineError


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Makes the home's file system seem to be of a kind, and returns the local disk."""

    def mount(kind):
        device = home().parent.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        (tmp_path / "mounts").write_text(f"36 25 {number} / /home rw shared:1 - {kind} a:/b rw\n")
        monkeypatch.setattr("npuflow.server.folder._MOUNTS", tmp_path / "mounts")
        monkeypatch.setattr("npuflow.server.folder._LOCAL_DISK", tmp_path)
        return tmp_path

    return mount


def test_the_database_stays_in_a_home_on_a_local_disk(mount):
    mount("ext4")
    assert (made_server_folder(), moved_folder_notice()) == (home() / "prefect", None)


def test_the_database_of_a_home_on_nfs_is_on_the_local_disk_and_the_user_is_told(mount):
    local_disk = mount("nfs4")
    folder = made_server_folder()
    assert folder.parent == local_disk and folder.stat().st_mode & 0o777 == 0o700
    assert str(folder) in moved_folder_notice()

    folder.rmdir()
    folder.symlink_to(local_disk)
    with pytest.raises(MachineError, match="not your own folder"):
        made_server_folder()
