"""A Ray cluster of several nodes, all on this machine's loopback address."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.helpers.agents import child_environment
from tests.helpers.server import free_port
from tfagents_lite.running import cluster

# The `ray` command, which with several nodes would otherwise listen on the outward address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
main()
"""


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class LocalCluster(contextlib.ExitStack):
    """Each node has one core, and its name in the variable `NODE`."""

    def __init__(self, home):
        super().__init__()
        self._home, self._port = home, free_port()
        self.address = f"127.0.0.1:{self._port}"
        quick = {"RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "0"}
        self._variables = child_environment(**cluster.private_environment(home), **quick)

    def start_head(self):
        return self._start("head", "--head", f"--port={self._port}", "--include-dashboard=false")

    def start_node(self, name, *options):
        return self._start(name, f"--address={self.address}", *options)

    def _start(self, name, *options):
        command = [sys.executable, "-uc", RAY_ON_LOOPBACK, "start", "--block", "--num-cpus=1"]
        command += ["--node-ip-address=127.0.0.1", "--disable-usage-stats", *options]
        log = Path(self._home, f"{name}.log")
        with log.open("w") as file:
            own = self._variables | {"NODE": name}
            node = subprocess.Popen(command, env=own, stdout=file, stderr=file)
        self.callback(kill_tree, node)
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.1)
        return node
