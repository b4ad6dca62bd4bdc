"""Letting the owner's idle OpenMP threads go during a step."""

import pytest

from shm_ring.vector import _openmp

from support import python, run


@pytest.mark.parametrize(("with_pause", "expected"), [(0.7, 100), (1.3, 0)])
def test_the_faster_way_is_kept_whatever_an_update_takes(monkeypatch, with_pause, expected):
    now, pauses = 0.0, []
    monkeypatch.setattr(_openmp, "_find_pause", lambda: pauses.append)
    monkeypatch.setattr(_openmp.time, "perf_counter", lambda: now)
    threads, counts = _openmp.IdleThreads(), []
    for step in range(200):
        pauses.clear()
        threads.before_step()
        now += (with_pause if pauses else 1) + (500 if step % 40 == 20 else 0)
        counts.append(len(pauses))
    assert sum(counts[100:]) == expected


def test_the_threads_go_and_no_setting_or_result_changes_and_a_fork_leaves_them_alone():
    pytest.importorskip("torch")
    script = """
        import os
        os.environ.pop("OMP_WAIT_POLICY", None), os.environ.pop("GOMP_SPINCOUNT", None)
        import time, torch
        from shm_ring.vector import _openmp

        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(3)
        values = torch.rand(1 << 20)
        total, busy, pause = values.sum(), threads(), _openmp._find_pause()
        if not pause:
            print("none")
            raise SystemExit
        if not (child := os.fork()):
            os._exit(_openmp._find_pause() is not None)
        assert os.waitpid(child, 0)[1] == 0
        pause(_openmp._SOFT_PAUSE)
        while threads() > busy - 2:
            time.sleep(0.01)
        assert torch.get_num_threads() == 3 and values.sum() == total
    """
    if run(python(script)).stdout == "none\n":
        pytest.skip("this torch has no GNU OpenMP, or this system does not show a fork")
