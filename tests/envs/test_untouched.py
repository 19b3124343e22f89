"""The training env gets no reset or step that training did not ask for."""

import gymnasium
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import Counter


class Tallied(Counter):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)


def test_evaluation_never_plays_in_the_training_env():
    env = Tallied()
    agent = small("DQN", lambda: env, num_envs=1)
    train(agent, 8)
    before = env.total, env.resets
    for other in (None, gymnasium.Wrapper(env), gymnasium.vector.SyncVectorEnv([lambda: env])):
        with pytest.raises(tfl.Error, match="object that the agent trains on"):
            agent.evaluate(other)
    assert (env.total, env.resets) == before


def test_loading_resets_nothing_and_evaluation_once_an_episode():
    env = Tallied()
    agent = tfl.load(small("DQN", Tallied).save("agent.tfl"), env, num_envs=1)
    assert env.resets == 0
    agent.evaluate(other := Tallied(), 3)
    assert (env.resets, other.resets) == (0, 3)
