import functools
import re

import numpy as np
import pytest
from pettingzoo.classic import tictactoe_v3

import tfagents_lite as tfl
from benchmarks.game_envs import move_values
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


def test_no_line_of_best_play_beats_the_tic_tac_toe_policy():
    policy = tfl.load_policy(FOLDER / "ppo_tictactoe")

    @functools.cache
    def positions(board, own_turn):
        cells, values = np.array([board]), move_values(board)
        if own_turn and values:
            planes = np.stack([cells == 1, cells == -1], -1).reshape(1, 3, 3, 2)
            seen = {"observation": planes.astype(np.int8), "action_mask": cells == 0}
            seat = f"player_{np.count_nonzero(cells) % 2 + 1}"
            moves = np.flatnonzero(policy.predict(seen, agent_id=seat)["probabilities"])
            assert all(values[move] == 0 for move in moves), board
        else:
            moves = [move for move in values if values[move] == 0]
        after = [tuple(-1 if i == move else -x for i, x in enumerate(board)) for move in moves]
        return 1 + sum(positions(next_board, not own_turn) for next_board in after)

    assert min(positions((0,) * 9, first) for first in (True, False)) > 9


def test_the_servers_config_lists_every_policy_and_every_agent_for_envs_has_one():
    config = (FOLDER / "models.config").read_text()
    assert set(re.findall(r'name: "(\w+)" base_path: "/models/\1"', config)) == set(SHIPPED)
    assert {name.split("_")[0].upper() for name in SHIPPED} == set(FOR_ENVS)
