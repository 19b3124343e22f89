import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import Counter
from tests.helpers.manifests import as_released

OBSERVATIONS = ("NormalizeObservation",)
REWARDS = ("NormalizeReward",)


class Scaled(wrappers.NormalizeReward):
    pass


def buried():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(Counter()), 9)


def registered():
    extra = (wrappers.NormalizeObservation.wrapper_spec(),)
    gymnasium.register("Normalized-v0", Counter, additional_wrappers=extra)
    return "Normalized-v0"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (registered, OBSERVATIONS),
        (buried, OBSERVATIONS),
        (lambda: buried, OBSERVATIONS),
        (lambda: Scaled(Counter()), REWARDS),
        (lambda: Scaled(buried()), OBSERVATIONS + REWARDS),
        (lambda: SyncVectorEnv([Counter, lambda: Scaled(Counter())]), REWARDS),
        (lambda: AsyncVectorEnv([buried]), OBSERVATIONS),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])), OBSERVATIONS),
        (
            lambda: wrappers.vector.NormalizeReward(
                SyncVectorEnv([Counter], autoreset_mode="SameStep")
            ),
            REWARDS,
        ),
    ],
)
def test_a_normalizing_wrapper_is_refused_by_name(make, words):
    env = make()
    for build in (tfl.A2C, tfl.check_env):
        with pytest.raises(tfl.Error, match=f"wrapped in {' and '.join(words)}, whose"):
            build(env)


def test_one_cannot_be_added_later():
    agent = small("A2C", Counter)
    for attempt in (
        lambda: small("PGPE", wrappers=["NormalizeReward"]),
        lambda: agent.configure(wrappers=["NormalizeObservation"]),
        lambda: agent.configure(buried),
        lambda: agent.evaluate(buried),
        lambda: tfl.load(agent.save("a.tfl"), buried),
    ):
        with pytest.raises(tfl.Error, match="Leave out the wrapper"):
            attempt()


def test_an_older_checkpoint_with_one_opens_and_trains_on_only_without_it():
    as_released(small("A2C").save("a.tfl"), {"wrappers": [{"wrapper": "NormalizeObservation"}]})
    loaded = tfl.load("a.tfl", "CartPole-v1")
    assert loaded.evaluate(episodes=1).mean_return > 0
    for attempt in (lambda: train(loaded, 8), lambda: tfl.load("a.tfl").export("out")):
        with pytest.raises(tfl.Error, match="Leave out the wrapper"):
            attempt()
    train(tfl.load("a.tfl", wrappers=[]), 8)


def test_wrappers_without_statistics_get_no_warning():
    env = wrappers.RecordEpisodeStatistics(wrappers.ClipReward(Counter(), 0, 1))
    assert tfl.check_env(env, steps=5).warnings == []
