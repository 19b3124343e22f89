import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
import tensorflow as tf
from pettingzoo.test import api_test
from pgx.tic_tac_toe import TicTacToe

import tfagents_lite as tfl
from tests.helpers.agents import XLA, same_weights, small, train
from tfagents_lite.errors import EnvError

LENGTH = 11


class Relay(TicTacToe):
    """Three players move in random order. The board has the time, the episode, the mover, and what
    it has been paid in all. Each step pays everyone something.
    """

    num_players = 3

    def _init(self, key):
        state = super()._init(key)
        board = jnp.zeros(9, jnp.int32).at[8].set(jax.random.randint(key, (), 0, 2**20))
        return state.replace(rewards=jnp.zeros(3), _x=state._x._replace(board=board))

    def _step(self, state, action, key):
        paid = jnp.float32([1, 10, 100]) * state._step_count
        board = state._x.board.at[:3].add(paid.astype(jnp.int32))
        return state.replace(
            current_player=jax.random.randint(key, (), 0, 3),
            rewards=paid,
            terminated=state._step_count == LENGTH,
            _x=state._x._replace(board=board),
        )

    def _observe(self, state, player):
        board = state._x.board
        return jnp.float32([state._step_count, board[8], player, board[player]])


def rollouts_of(name, **settings):
    agent = small(name, tfl.envs.from_jax(Relay()), competitive=False, num_envs=3, **settings)
    found, learn = [], agent.experience.learn

    def noted(rollout):
        seen = [x["observation"] for x in (rollout.observation, rollout.next_observation)]
        flags = tf.stack([rollout.reward, rollout.terminated, rollout.first], axis=-1)
        tf.numpy_function(lambda x: found.append(x.copy()), [tf.concat([*seen, flags], -1)], [])
        learn(rollout)

    agent.experience.learn = noted
    history = train(agent, 900)
    return np.concatenate(found), history


@pytest.mark.parametrize(("name", "length"), [("PPO", 20), ("A2C", 1), ("DQN", 2)])
def test_each_move_is_learnt_once_with_its_own_rewards_and_next_turn(name, length):
    rows, history = rollouts_of(name, rollout_length=length)
    time, episode, player, paid, later, same_episode, same_player, paid_later, *rest = rows.T
    reward, terminated, first = rest
    going = terminated == 0
    total = 10**player * LENGTH * (LENGTH + 1) / 2
    np.testing.assert_array_equal(reward, np.where(going, paid_later, total) - paid)
    assert ((same_episode == episode) & (same_player == player) & (later > time))[going].all()
    follows = going[:, :-1] & (time[:, 1:] == later[:, :-1]) & (episode[:, 1:] == episode[:, :-1])
    np.testing.assert_array_equal(first[:, 1:], ~follows)
    for times, episodes in zip(time, episode, strict=True):
        for number in list(dict.fromkeys(episodes))[:-1]:
            assert sorted(times[episodes == number]) == list(range(LENGTH))
    if name != "A2C":  # Nearly every run of one player's moves stays whole.
        assert first.sum() < 1.2 * terminated.sum()
    assert history["train/length"] == [LENGTH]
    assert history["train/return/player_1"] == [660]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", XLA),
        ("PPO", {"memory": "gru", "memory_inputs": "reward"}),
        ("DQN", {"longest_repeat": 3}),
    ],
)
def test_self_play_resumes_exactly_whatever_the_calls(name, settings):
    agent = small(name, "pgx/kuhn_poker", **settings)
    train(agent, 40)
    loaded = tfl.load(agent.save("agent.tfl"))
    train(agent, 80)
    assert not same_weights(agent, loaded)
    train(loaded, 24)
    loaded.configure(gamma=loaded.settings.gamma)
    train(loaded, 56)
    assert same_weights(agent, loaded)


def test_self_play_learns_in_one_program_and_exports(capsys):
    agent = tfl.PPO("pgx/tic_tac_toe", seed=0)
    assert agent.settings.competitive
    agent.fit(300_000, verbose=2, steps_per_epoch=300_000)
    assert "inside the XLA program" in "".join(capsys.readouterr())
    score = tfl.load_policy(agent.export("out")).evaluate("pgx/tic_tac_toe", 200, seed=0)
    assert score.wins > 0.8 and score.losses < 0.08


def test_a_team_and_stacked_frames_are_played_from_python(capsys):
    team = tfl.Team("pgx/tic_tac_toe", {"player_0": tfl.A2C, "player_1": "random"}, seed=0)
    assert team.fit(600, verbose=2).history["train/length"][0] >= 5
    small("A2C", "pgx/tic_tac_toe", frame_stack=2).fit(16, verbose=2)
    assert "inside the" not in "".join(capsys.readouterr())


def test_a_team_resumes_exactly_from_its_id():
    members = {"player_0": tfl.A2C, "player_1": tfl.A2C}
    team = tfl.Team("pgx/kuhn_poker", members, seed=0, jit_compile=False)
    team.fit(200, verbose=0)
    loaded = tfl.load(team.save("team.tfl"))
    for each in (team, loaded):
        each.fit(200, verbose=0)
    assert same_weights(team, loaded)
    assert (
        loaded.evaluate(episodes=4, seed=0).mean_return
        == team.evaluate(episodes=4, seed=0).mean_return
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_game_follows_pettingzoos_api():
    api_test(tfl.envs.from_jax(pgx.make("tic_tac_toe"))(), num_cycles=20)


class Cut(TicTacToe):
    def _step(self, state, action, key):
        return super()._step(state, action, key).replace(truncated=state._step_count == 3)


def test_a_truncated_game_is_refused_before_it_is_learnt_from():
    agent = small("PPO", tfl.envs.from_jax(Cut()))
    with pytest.raises(EnvError, match="must end by termination"):
        train(agent, 100)
    assert agent.updates == 0
