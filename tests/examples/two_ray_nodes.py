"""Runs examples/ray_cluster.py on two local nodes, and writes what happened to a JSON file.

Nothing here may reach past the loopback interface, and by default Ray does so in three places.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

# Otherwise Ray finds its own address by connecting a socket to a public DNS server.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (or on a busy machine they take minutes to exit)

import psutil
import ray
from ray.cluster_utils import Cluster

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_cluster.py"
NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "num_cpus": 0,
    "num_gpus": 0,
    "resources": {"TPU": 0},  # detecting a TPU's type asks the cloud's metadata service
    "object_store_memory": 80 << 20,
}

# Even with the dashboard and usage stats off, the API server asks the metadata services which cloud
# this is, and reports that usage stats are off. Ray has no setting for that, and needs no server.
NO_API_SERVER = mock.patch("ray._private.node.Node.start_api_server")


def addresses_in_use():
    me = psutil.Process()
    family = {me.pid, *(child.pid for child in me.children(recursive=True))}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in family]
    return sorted({end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end})


def main(directory):
    cluster = Cluster()
    try:
        with NO_API_SERVER:
            nodes = [
                cluster.add_node(**NODE, no_monitor=True),
                cluster.add_node(**NODE),
            ]
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        history, servers = runpy.run_path(str(EXAMPLE))["train"](actors_per_node=2, rounds=4)
        report = {
            "nodes": [node.node_id for node in nodes],
            "servers": servers,
            "rounds": [
                [{"node": e["node"], "version": e["version"], "steps": len(e["obs"])} for e in each]
                for each in history
            ],
            "addresses": addresses_in_use(),
        }
        Path(directory, "report.json").write_text(json.dumps(report))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
