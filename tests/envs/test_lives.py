"""Space Invaders has three lives, and a player who stands still loses them in 700 steps or so."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.playing import play_episodes
from tfagents_lite.envs.wrappers import LIFE_LOST

GAME = "ALE/SpaceInvaders-v5"
FIRE = np.array([1])


def own_function(lives=True):
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(GAME, frameskip=1), terminal_on_life_loss=lives
    )
    return gymnasium.wrappers.RecordEpisodeStatistics(env)


@contextlib.contextmanager
def batch_of(env, subprocess=False, **kwargs):
    with contextlib.closing(EnvMaker(env, kwargs)) as maker:
        task = maker.task(2)
        with contextlib.closing(maker.pool(1, subprocess)) as pool:
            yield Envs(pool, task, record=True)


def first_game(envs):
    """The logs of the first game, and the steps at which the learner saw a termination."""
    ends = []
    envs.start_training()
    while not (logs := envs.drain()):
        seen, _, signals = envs.training_arrays(FIRE)
        assert signals[0, 1] == signals[0, 2]
        if signals[0, 1]:
            ends.append(envs.steps[0])
            np.testing.assert_array_equal(*seen["observation"][0])
    return logs, ends


@functools.cache
def whole_game():
    with batch_of(GAME) as envs:
        return first_game(envs)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (GAME, {"terminal_on_life_loss": True}),
        (own_function, {"subprocess": True}),
        (lambda: gymnasium.vector.VectorWrapper(SyncVectorEnv([own_function])), {}),
        (lambda: AsyncVectorEnv([own_function], autoreset_mode="SameStep"), {}),
    ],
    ids=["id", "own function in a subprocess", "wrapped vector env", "async vector env"],
)
def test_training_ends_an_episode_at_each_life_and_logs_the_whole_game(env, options):
    with batch_of(env, **options) as envs:
        logs, ends = first_game(envs)
    assert len(ends) == 3
    assert (logs, ends[-1:]) == whole_game()


@pytest.mark.slow
def test_evaluation_scores_whole_games_and_leaves_the_users_wrapper_as_it_was():
    env, scores = own_function(), []
    for game in (env, own_function(lives=False)):
        with batch_of(game) as envs:
            *score, (info,) = play_episodes(envs, lambda *_: FIRE, [0], 9999)
        scores.append(score)
        assert info["lives"] == 0 and LIFE_LOST not in info
    np.testing.assert_array_equal(*scores)
    assert env.get_wrapper_attr("terminal_on_life_loss")


def test_a_game_resumes_exactly_just_after_a_lost_life():
    with batch_of(own_function) as first, batch_of(own_function) as second:
        first.start_training()
        while not first.training_arrays(FIRE)[2][0, 1]:
            pass
        saved = first.snapshot()
        assert saved["lengths"] == saved["steps"]
        assert second.restore(saved, first.observation, FIRE.dtype) is None
