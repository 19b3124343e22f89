"""The jobs of `sweep` and `tune` on a cluster whose machines differ from the driver's."""

import contextlib
import ntpath
import os
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.cluster import LocalCluster, kill_tree
from tfagents_lite.running import cluster
from tfagents_lite.running.jobs import Job, RayJobs, _request, _run_on_node, wants_gpu

pytestmark = pytest.mark.ray

JOB = """
import os, pathlib, time

def wait_for(path):
    print("on", os.environ["NODE"], flush=True)
    while not pathlib.Path(path).exists():
        time.sleep(0.05)
"""


def waiting(path, log, gpu):
    return Job(lambda: __import__("waiting").wait_for(path), log, gpu)


def wait_until_started(log, jobs):
    while "\non " not in log.read_text():
        assert not jobs.wait(timeout=0.1), log.read_text()


@pytest.mark.slow
def test_jobs_on_a_cluster_that_grows_and_loses_a_node(tmp_path, monkeypatch):
    Path("waiting.py").write_text(JOB)
    first, second = tmp_path / "1.log", tmp_path / "2.log"
    with LocalCluster(tmp_path) as nodes:
        nodes.start_head()
        monkeypatch.setenv("RAY_ADDRESS", nodes.address)
        jobs = nodes.enter_context(contextlib.closing(RayJobs(None)))
        assert jobs.slots == 2  # One more than fits, which an autoscaler sees waiting.
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", "/only/on/the/driver/python")
            jobs.start(lost := waiting("never", second, gpu=True))
        node = nodes.start_node("second", "--num-gpus=1")
        wait_until_started(second, jobs)
        assert jobs.slots == 4
        # The only core that is free has no GPU beside it.
        jobs.start(quick := waiting("waiting.py", first, gpu=False))
        assert jobs.wait(timeout=100) == {quick: (True, None)}
        assert ("on head" in first.read_text(), "on second" in second.read_text()) == (True, True)
        kill_tree(node)
        assert not jobs.wait()[lost].succeeded
        assert "Ray could not finish the job" in second.read_text()

        # What the driver writes there, the node does not see.
        monkeypatch.setattr("tfagents_lite.running.jobs._note", lambda *_: None)
        jobs.start(waiting("waiting.py", first, gpu=False))
        with pytest.raises(tfl.Error, match="does not share the folder .* same path"):
            jobs.wait()


def test_a_job_starts_on_a_node_that_lacks_the_drivers_working_folder(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("Job 1\n")
    request = _request(Job(lambda: __import__("no_such_module")))
    outcome = _run_on_node(request, "/only/on/the/driver", log, "Job 1")
    assert not outcome.succeeded
    assert "No module named" in outcome.value.splitlines()[-1]


@pytest.mark.parametrize(
    ("device", "wanted"), [("cpu", False), ("/device:CPU:0", False), ("GPU", True), ("none", None)]
)
def test_a_plans_device_decides_whether_its_job_asks_for_a_gpu(device, wanted):
    assert wants_gpu(device) is wanted


def test_workers_are_sent_the_users_import_paths_and_not_the_drivers_installation(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    paths = set(map(Path, cluster.own_import_paths()))
    assert Path.cwd().resolve() in paths
    installed = (Path(np.__file__).parents[1], Path(sysconfig.get_path("stdlib")))
    assert not paths & {path.resolve() for path in installed}


def test_a_private_cluster_has_its_own_home_on_windows_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "USERPROFILE": "C:\\Users\\me"})
    before, private = dict(os.environ), tmp_path / "private"
    private.mkdir()
    os.environ.update(cluster.private_environment(private))
    assert Path(ntpath.expanduser("~/ray_bootstrap_config.yaml")).is_file()
    cluster.restore_home()
    assert before.items() <= os.environ.items()
