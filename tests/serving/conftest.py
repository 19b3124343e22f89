import functools
import os

import pytest
from gymnasium import spaces

from tests.helpers.agents import small, train
from tests.helpers.envs import Random

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the tests that import ONNX Runtime themselves.


@pytest.fixture(scope="package")
def masked(tmp_path_factory):
    """A DQN with Dict inputs, a normaliser and masks; its env; and its export."""
    parts = {"Arm angle": spaces.Box(990, 1010, (2,)), "gear": spaces.Discrete(3, start=1)}
    env = functools.partial(Random, spaces.Dict(parts), spaces.Discrete(3, start=-1), "info")
    agent = small("DQN", env, activation="relu", normalize_observations=True)
    train(agent, 100)
    return agent, env, agent.export(tmp_path_factory.mktemp("masked"))
