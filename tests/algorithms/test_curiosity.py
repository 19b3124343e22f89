import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from benchmarks.small_envs import DeepSea
from tests.helpers.agents import XLA, same_weights, small, train
from tests.helpers.envs import Counter
from tfagents_lite.errors import SettingsError

BOTH = pytest.mark.parametrize("name", ["DQN", "PPO"])


class Varied(Counter):
    """Every kind of observation. It fails on an action that its mask forbids."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
        clock=spaces.Box(0, 2e9, (), np.float64),
        action_mask=spaces.MultiBinary(3),
    )

    def __init__(self):
        super().__init__(7, action_space=spaces.Discrete(3))

    def observe(self):
        picture = self.np_random.integers(256, size=(6, 6, 3), dtype=np.uint8)
        pair, clock = (self.count % 3, np.int8([1, 0])), np.float64(1.7e9 + self.count)
        mask = np.int8(np.arange(3) != self.count % 3)
        return {"picture": picture, "pair": pair, "clock": clock, "action_mask": mask}

    def step(self, action):
        assert action != self.count % 3
        return super().step(action)


@pytest.mark.slow
def test_dqn_finds_the_bottom_of_a_deep_sea_only_with_it_and_its_values_stay_the_envs():
    plain, curious = (tfl.DQN(lambda: DeepSea(14), seed=0, curiosity=x) for x in (False, True))
    for agent in (plain, curious):
        agent.fit(42_000, verbose=0)
    assert plain.evaluate(episodes=1).mean_return <= 0
    assert curious.evaluate(episodes=1).mean_return == pytest.approx(0.99)
    assert curious.value([DeepSea(14).reset()[0]])[0] == pytest.approx(0.99**14, abs=0.3)


class Corridor(Counter):
    """Pays nothing. One action leads on, and the other two back."""

    observation_space = spaces.Box(0, 40, (1,))

    def __init__(self):
        super().__init__(40, action_space=spaces.Discrete(3))
        self.place = self.furthest = 0

    def observe(self):
        self.place *= self.count > 0
        return np.float32([self.place])

    def step(self, action):
        self.place = max(self.place + (1 if action == 0 else -1), 0)
        self.furthest = max(self.furthest, self.place)
        seen, _, *rest = super().step(action)
        return seen, 0.0, *rest


@pytest.mark.slow
def test_ppo_goes_where_no_reward_leads_and_its_values_stay_the_envs():
    agent = tfl.PPO(Corridor, seed=0, curiosity=True)
    assert set(train(agent, 30_000)["train/return"]) == {0}
    assert max(agent.envs.get_attr("furthest")) >= 38
    assert abs(agent.value([[0], [10], [20]])).max() < 0.02


@BOTH
@pytest.mark.parametrize(
    ("env", "settings"),
    [("CartPole-v1", XLA), (Varied, {}), ("CartPole-v1", {"memory": "gru"})],
    ids=["xla", "varied", "memory"],
)
@pytest.mark.slow_after_first
def test_it_resumes_exactly(name, env, settings):
    agent = small(name, env, curiosity=True, exact_resume=True, **settings)
    train(agent, 64)
    loaded = tfl.load(agent.save("agent.tfl"), env)
    logs = train(agent, 200)
    assert train(loaded, 200)["train/novelty"] == pytest.approx(logs["train/novelty"])
    assert same_weights(agent, loaded)


@BOTH
def test_units_change_no_action(name):
    def scaled():
        env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda x: x / 1024)
        space = spaces.Box(-np.inf, np.inf, (4,))
        return gymnasium.wrappers.TransformObservation(env, lambda x: x * 64, space)

    settings = {"curiosity": True, "normalize_observations": True}
    first, second = (train(small(name, x, **settings), 400) for x in ("CartPole-v1", scaled))
    assert first["train/novelty"] == pytest.approx(second["train/novelty"])
    assert first["train/length"] == second["train/length"]


@BOTH
def test_it_is_a_switch_and_an_export_holds_none_of_it(name):
    agent = small(name, curiosity=True)
    train(agent, 40)
    curious = agent.export("curious")
    agent.configure(curiosity=False)
    plain = agent.export("plain")
    sizes = [sum(x.stat().st_size for x in path.glob("variables/*")) for path in (curious, plain)]
    assert sizes[0] == sizes[1]
    assert "train/novelty" not in train(agent, 40)
    agent.configure(curiosity=True)
    assert "train/novelty" in train(agent, 40)


@BOTH
@pytest.mark.slow
def test_it_works_in_a_game(name):
    from pettingzoo.classic import tictactoe_v3

    assert train(small(name, tictactoe_v3.env, curiosity=True), 80)["train/novelty"][0] > 0


@pytest.mark.ray
def test_workers_get_the_explorers_latest_weights():
    agent = small("DQN", curiosity=True, workers=1)
    train(agent, 80)
    sent = agent._trainer._loop._bundle.values()
    latest = np.array(agent.explorer.promise.later.weights[0])
    assert any(np.array_equal(x, latest) for x in sent)
    agent.close()


def test_a_log_cannot_be_explored():
    with pytest.raises(SettingsError, match="curiosity acts on the policy's own episodes"):
        small("DQN", curiosity=True).fit_offline(tfl.record(None, "CartPole-v1", episodes=2), 1)
