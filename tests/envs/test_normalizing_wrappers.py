import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import tfagents_lite as tfl
from tests.helpers.envs import Counter

OBSERVATIONS = ("NormalizeObservation", "normalize_observations=True")
REWARDS = ("NormalizeReward", "normalize_rewards=True")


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
        (
            lambda: wrappers.vector.NormalizeReward(
                SyncVectorEnv([Counter], autoreset_mode="SameStep")
            ),
            REWARDS,
        ),
    ],
)
def test_check_env_names_a_normalizing_wrapper_and_its_setting_once(make, words):
    (warning,) = tfl.check_env(make(), steps=5).warnings
    assert {word for word in OBSERVATIONS + REWARDS if word in warning} == set(words)


def test_a_vector_wrapper_that_would_count_autoreset_steps_is_refused_with_the_setting():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter]))
    with pytest.raises(tfl.Error, match=".*".join(OBSERVATIONS)):
        tfl.check_env(env)


def test_wrappers_without_statistics_get_no_warning():
    env = wrappers.RecordEpisodeStatistics(wrappers.ClipReward(Counter(), 0, 1))
    assert tfl.check_env(env, steps=5).warnings == []
