"""The Ray example on two local nodes. They share one /dev/shm, so node ids prove the placement."""

import contextlib
import ipaddress
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support import files_in_dev_shm, run, wait_until


def started_with(home):
    """Return the processes that inherited this HOME, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                found.append(process)
    return found


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_each_node_serves_its_own_actors_with_the_newest_weights():
    files_before = files_in_dev_shm()
    with tempfile.TemporaryDirectory() as home:  # tmp_path is too long for Ray's socket names
        # SPT_NOENV keeps Ray's process titles from overwriting the environment that /proc shows.
        env = {**os.environ, "HOME": home, "RAY_TMPDIR": home, "SPT_NOENV": "1"}
        try:
            run([sys.executable, Path(__file__).with_name("two_ray_nodes.py"), home], 300, env=env)
            wait_until(lambda: not started_with(home))
        finally:
            for process in started_with(home):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        report = json.loads(Path(home, "report.json").read_text())
    assert files_in_dev_shm() <= files_before
    assert report["addresses"] and all(map(is_loopback, report["addresses"])), report["addresses"]

    nodes, rounds = report["nodes"], report["rounds"]
    assert len(set(nodes)) == 2
    assert sorted(server["node"] for server in report["servers"]) == sorted(nodes)
    for version, episodes in enumerate(rounds, start=1):
        assert {(e["node"], e["version"]) for e in episodes} == {(n, version) for n in nodes}
    for server in report["servers"]:
        beside = [
            e["steps"] for episodes in rounds for e in episodes if e["node"] == server["node"]
        ]
        assert server["requests"] == sum(beside)
        assert (server["version"], server["clients_attached"]) == (len(rounds), 2)

    first, *_, last = (sum(e["steps"] for e in episodes) for episodes in rounds)
    assert last > 1.3 * first, "the weights that were broadcast did not improve the policy"
