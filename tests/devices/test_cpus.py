import os

import pytest

from npuflow.devices.cpus import (
    auto_jobs,
    auto_make_jobs,
    usable_cpus,
    usable_memory_bytes,
    workers_that_fit,
)


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """Makes the /proc/self of a process with 64 CPUs, and its cgroup's files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def make(cgroup, root, filesystem, files):
        (tmp_path / "cgroup").write_text(f"{cgroup}\n")
        mount = f"37 36 0:33 {root} {tmp_path}/fs rw shared:9 - {filesystem}\n"
        (tmp_path / "mountinfo").write_text(mount)
        for name, content in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{content}\n")
        return tmp_path

    return make


def test_the_tightest_limit_above_us_binds(proc):
    files = {
        "ci/job/cpu.max": "max 100000",
        "ci/cpu.max": "250000 100000",
        "ci/job/memory.max": 1 << 20,
        "ci/memory.max": "max",
    }
    ours = proc("0::/ci/job", "/", "cgroup2 cgroup2 rw", files)
    assert (usable_cpus(ours), usable_memory_bytes(ours)) == (3, 1 << 20)


@pytest.mark.parametrize(("quota_us", "cpus"), [(400_000, 4), (10_000, 1), (-1, 64)])
def test_a_version_1_container_follows_its_quota(proc, quota_us, cpus):
    files = {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 100_000}
    ours = proc("3:cpu,cpuacct:/docker/ab", "/docker/ab", "cgroup cgroup rw,cpu,cpuacct", files)
    assert usable_cpus(ours) == cpus


def test_without_cgroups_the_affinity_decides(proc, tmp_path):
    assert usable_cpus(tmp_path / "absent") == 64


def test_jobs_and_make_jobs_share_the_cpus():
    assert auto_jobs() * auto_make_jobs(auto_jobs()) == auto_make_jobs(1) == usable_cpus()
    assert auto_make_jobs(10_000) == 1


def test_workers_are_fitted_to_a_containers_limit_on_processes(proc):
    ours = proc("0::/ci", "/", "cgroup2 cgroup2 rw", {"ci/pids.max": 128, "ci/pids.current": 16})
    notices = []
    assert [workers_that_fit(n, "--jobs", notices.append, ours) for n in (4, 9)] == [4, 4]
    assert notices == [
        "--jobs is lowered from 9 to 4, to stay within the container's limit on processes."
    ]
