"""Every agent's main job, as it is also run on the lowest versions of the dependencies."""

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, same_weights, small, task_for, train
from tests.helpers.commands import SMALL, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ALL)
def test_an_agent_trains_resumes_and_exports(name):
    env = "tf/" * (name in ("A2C", "TD3")) + task_for(name)
    agent = small(name, env, jit_compile="auto")
    start = agent.get_weights()
    train(agent, 40, tfl.callbacks.TensorBoard("logs"))
    resumed = tfl.load(agent.save("agent.tfl"))
    for each in (agent, resumed):
        train(each, 40)
    assert same_weights(agent, resumed)
    assert not all(map(np.array_equal, start, agent.get_weights()))
    policy = tfl.load_policy(agent.export("export"))
    ours, theirs = (x.evaluate(task_for(name), 2, 0, 20).returns for x in (agent, policy))
    assert theirs == pytest.approx(ours, rel=1e-4)


def test_the_command_line_trains_and_resumes(capsys):
    assert run("train", "a2c", "CartPole-v1", "--steps=128", "--out=run", *SMALL) == 0
    assert run("resume", "run", "--steps=256", "--set=learning_rate=0.01") == 0
    assert tfl.load("run").steps == 256
    assert "savedmodel/2" in capsys.readouterr().out
