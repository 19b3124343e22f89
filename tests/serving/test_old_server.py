"""`make test-old-server` runs this, with an environment that has only TensorFlow 2.18."""

import functools
import json
import os
import subprocess

import numpy as np
import pytest
from gymnasium import spaces

from tests.helpers import graph
from tests.helpers.agents import ALL, CONTINUOUS, ROOT, small, train
from tests.helpers.envs import Random

OLD_PYTHON = os.environ.get("OLD_TENSORFLOW_PYTHON")


@pytest.mark.skipif(not OLD_PYTHON, reason="OLD_TENSORFLOW_PYTHON is not set")
def test_exports_load_and_agree_under_tensorflow_2_18():
    image = spaces.Box(0, 255, (3, 9, 9), np.uint8)
    seen = spaces.Dict(view=image, level=spaces.Box(0, 9, (2,)), gears=spaces.MultiDiscrete([2, 3]))
    versions = sorted(ROOT.glob("savedmodels/*/1"))
    for name in ALL:
        task = (spaces.Box(-2, 1, (2,)),) if name in CONTINUOUS else (seen["gears"], "info")
        env = functools.partial(Random, seen, *task)
        agent = small(name, env, normalize_observations=True)
        train(agent, 24)
        versions.append(agent.export(name))
    command = [ROOT / OLD_PYTHON, graph.__file__, *versions]
    old = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert old["tensorflow"].startswith("2.18.")
    for version, answer in zip(versions, old["answers"], strict=True):
        new = graph.Graph(version)
        for key, expected in new.run(new.sample_request(), "details").items():
            np.testing.assert_allclose(answer[key], expected, rtol=1e-4, atol=1e-5)
