import gc
import itertools
import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or each process takes it all.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on the loopback address.
os.environ["TFAGENTS_LITE_CACHE"] = "off"
os.environ.pop("RAY_ADDRESS", None)

import pytest
import tensorflow as tf

from tfagents_lite.agent.presets import AGENTS

# Two devices, for the tests of placement and of replicas.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Tracing makes millions of objects, and Python would search them for cycles all the time.
gc.freeze()
gc.set_threshold(200_000, 10, 30)
# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_overlap_by_the_clock(monkeypatch):
    """A busy machine makes any env look slow. The tests of overlapping ask for it."""
    monkeypatch.setattr("tfagents_lite.running.relay._WORTH_OVERLAPPING", 1e3)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("there is no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave the matrix of agents to the slow suite: `make test` takes DQN and PPO, or the first."""

    def agent_of(case):
        values = getattr(getattr(case, "callspec", None), "params", {}).values()
        return next((x for x in values if isinstance(x, str) and x in AGENTS), None)

    for _, group in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = quick = [case for case in group if not case.get_closest_marker("slow")]
        if cases and not cases[0].get_closest_marker("every_agent"):
            agents = [agent for agent in map(agent_of, cases) if agent]
            kept = {"DQN", "PPO"}.intersection(agents) or set(agents[:1])
            quick = [case for case in cases if agent_of(case) in {None, *kept}]
        if cases and cases[0].get_closest_marker("slow_after_first"):
            quick = quick[:1]
        for case in cases:
            if case not in quick:
                case.add_marker(pytest.mark.slow)
