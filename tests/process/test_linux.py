"""What Python asks of Linux."""

import os

import pytest

from shm_ring._process import linux

from support import python, run


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("2:cpu,cpuacct:/host", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("2:memory:/", {}, 8),
    ],
)
def test_the_count_of_cores_heeds_the_cgroups(groups, files, cores, tmp_path, monkeypatch):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "_OWN_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert linux.usable_cores() == cores


def test_a_file_size_limit_is_named():
    code = """
        import resource
        from shm_ring._process import linux

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            linux.allocate(linux.memory_file("test"), 0, 8192)
        except OSError as error:
            print(error)
    """
    assert "ulimit -f" in run(python(code)).stdout
