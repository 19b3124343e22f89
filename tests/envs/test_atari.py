import gymnasium
import numpy as np
import pytest

from tests.helpers.agents import replayed, small, train
from tfagents_lite.envs.maker import EnvMaker


@pytest.mark.slow
@pytest.mark.parametrize("game", ["ALE/Pong-v5", "ALE/Seaquest-v5"])
def test_a_seed_gives_the_usual_episode_without_reading_the_rom_again(game, monkeypatch):
    def episode(env, seed):
        frames = [env.reset(seed=seed)[0]]
        return frames + [env.step(step % 6)[0] for step in range(60)]

    quick = EnvMaker(game).factory()
    usual = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(game, frameskip=1))
    expected = [episode(usual, seed) for seed in range(4)]
    np.testing.assert_equal([episode(quick, seed) for seed in range(2)], expected[:2])
    monkeypatch.setattr("ale_py.roms.get_rom_path", None)
    np.testing.assert_equal([episode(quick, seed) for seed in (3, 2, 1, 0)], expected[::-1])


@pytest.mark.slow
def test_ales_own_vector_env_trains_with_no_autoreset_step():
    from ale_py.vector_env import AtariVectorEnv

    options = {"max_num_frames_per_episode": 40, "noop_max": 0, "use_fire_reset": False}
    agent = small("DQN", AtariVectorEnv("pong", 2, **options), warmup_steps=999)
    assert train(agent, 80)["train/length"] == [10]
    assert replayed(agent, 8).observation["observation"].shape == (8, 4, 84, 84)
