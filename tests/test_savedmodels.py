import re

import pytest
from pettingzoo.classic import tictactoe_v3

import tfagents_lite as tfl
from benchmarks.game_envs import chance_of_losing
from tests.helpers.agents import FOR_ENVS, ROOT
from tests.helpers.graph import Graph

FOLDER = ROOT / "savedmodels"
# Each policy's env, how many episodes to play, and the least that it should average.
SHIPPED = {
    "a2c_acrobot": ("Acrobot-v1", 20, -100),
    "ddpg_pendulum": ("Pendulum-v1", 40, -200),
    "dqn_cartpole": ("CartPole-v1", 5, 475),
    "pgpe_mountaincarcontinuous": ("MountainCarContinuous-v0", 10, 90),
    "ppo_cartpole_memory": ("benchmarks.hidden:CartPoleNoVelocity-v1", 5, 475),
    "ppo_lunarlander": ("LunarLander-v3", 20, 200),
    "ppo_tictactoe": (tictactoe_v3.env, 200, 0.75),
    "sac_halfcheetah": ("HalfCheetah-v5", 3, 5000),
    "td3_pendulum": ("Pendulum-v1", 40, -200),
    "xqc_pendulum": ("Pendulum-v1", 40, -200),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_policy_is_small_servable_and_good(name):
    env, episodes, least = SHIPPED[name]
    assert sum(path.stat().st_size for path in (FOLDER / name).rglob("*")) < 1e6
    assert Graph(FOLDER / name / "1").faults() == []
    assert tfl.load_policy(FOLDER / name).evaluate(env, episodes, seed=0).mean_return >= least


def test_no_line_of_best_play_beats_the_tic_tac_toe_policy(tmp_path):
    untrained = tfl.PPO(tictactoe_v3.env, seed=0).export(tmp_path)
    assert chance_of_losing(tfl.load_policy(untrained)) > 0.5
    assert chance_of_losing(tfl.load_policy(FOLDER / "ppo_tictactoe")) == 0


def test_the_servers_config_lists_every_policy_and_every_agent_for_envs_has_one():
    config = (FOLDER / "models.config").read_text()
    assert set(re.findall(r'name: "(\w+)" base_path: "/models/\1"', config)) == set(SHIPPED)
    assert {name.split("_")[0].upper() for name in SHIPPED} == set(FOR_ENVS)
