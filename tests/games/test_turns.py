"""Each agent's steps, against values worked out on paper."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.utils.conversions import parallel_to_aec

import tfagents_lite as tfl
from tests.helpers.agents import XLA, replayed, small, train
from tests.helpers.games import Nim, Roles, Scripted, ScriptedRounds, Watcher
from tfagents_lite.envs.games.records import Record
from tfagents_lite.experience.streams import Stream, Streams

END = dict.fromkeys("ab", "terminated")
# Each step is its agent, the time it saw, its reward, the time it saw next, and `terminated`.
CASES = {
    "the loser gets its last reward": (
        [("a", {}, {}), ("b", {}, {}), ("a", {"a": 1, "b": -1}, END)],
        {("a", 0, 0, 2, 0), ("a", 2, 1, 3, 1), ("b", 1, -1, 3, 1)},
    ),
    "twice in a row": (
        [
            ("a", {"a": 1, "b": 10}, {}),  # b has not moved yet, so no action earned this.
            ("b", {"a": 2, "b": 20}, {}),
            ("b", {"a": 4, "b": 40}, {}),
            ("a", {"a": 8, "b": 80}, END),
        ],
        {("a", 0, 7, 3, 0), ("a", 3, 8, 4, 1), ("b", 1, 20, 2, 0), ("b", 2, 120, 4, 1)},
    ),
    "joins late": (
        [("a", {"a": 1}, {}), ("a", {"a": 2}, {"b": "joins"}), ("b", {"a": 4, "b": 8}, END)],
        {("a", 0, 1, 1, 0), ("a", 1, 6, 3, 1), ("b", 2, 8, 3, 1)},
    ),
    "leaves early": (
        [
            ("b", {}, {}),
            ("a", {"b": -5}, {"b": "terminated"}),
            ("a", {"a": 3}, {"a": "terminated"}),
        ],
        {("b", 0, -5, 2, 1), ("a", 1, 0, 2, 0), ("a", 2, 3, 3, 1)},
    ),
    "truncated alone": (
        [("a", {"a": 1}, {}), ("b", {"a": 2}, {"a": "truncated"}), ("b", {}, {"b": "terminated"})],
        {("a", 0, 3, 2, 0), ("b", 1, 0, 2, 0), ("b", 2, 0, 3, 1)},
    ),
}
ROUNDS = [
    ({"a": 1, "b": 2}, {"b": "truncated", "c": "joins"}),
    ({"a": 4, "c": 8}, {"a": "terminated"}),
    ({"c": 16}, {"c": "terminated"}),
]
IN_ROUNDS = {("a", 0, 1, 1, 0), ("a", 1, 4, 2, 1), ("b", 0, 2, 1, 0)}
IN_ROUNDS |= {("c", 1, 8, 2, 0), ("c", 2, 16, 3, 1)}


class Abrupt(Scripted):
    """Empties `agents` at the end, and gives no last turns."""

    def step(self, action):
        super().step(action)
        if self.time == len(self.script):
            self.agents = []


class Repaying(Scripted):
    """Adds the last rewards again each time that an agent leaves."""

    def step(self, action):
        rewards = dict(self.rewards)
        super().step(action)
        if action is None:
            self.rewards = {agent: rewards[agent] for agent in self.agents}
            self._accumulate_rewards()


class Lingering(ScriptedRounds):
    """Goes on listing the agents that are done."""

    def step(self, actions):
        self.agents = list(actions)
        results = super().step(actions)
        self.agents = sorted({*self.agents, "a", "b"})
        return results


def columns_of(env, steps=60, **settings):
    """The steps of each column of the rollouts, with their `first` flags."""
    agent = small("A2C", env, Watcher, competitive=False, **settings)
    train(agent, steps)
    whole = tf.nest.map_structure(lambda *x: np.concatenate(x).swapaxes(0, 1), *agent.rollouts)
    who = np.array(list("abc"))[whole.observation["agent_id"].astype(int)]
    before, after = (x["observation"][..., 0] for x in (whole.observation, whole.next_observation))
    tables = (who, before, whole.reward, after, whole.terminated, whole.first)
    return [list(zip(*row, strict=True)) for row in zip(*(x.tolist() for x in tables), strict=True)]


def require_steps(env, expected, **settings):
    columns = columns_of(env, **settings)
    assert {step[:5] for column in columns for step in column} == expected
    joined = [pair for column in columns for pair in itertools.pairwise(column) if not pair[1][5]]
    assert joined
    assert all((one[0], one[3], one[4]) == (other[0], other[1], 0) for one, other in joined)


@pytest.mark.parametrize("case", CASES)
def test_a_step_closes_at_its_agents_next_turn(case):
    script, expected = CASES[case]
    require_steps(functools.partial(Scripted, script), expected)


def test_the_loser_is_paid_in_an_env_that_gives_no_last_turns():
    script, expected = CASES["the loser gets its last reward"]
    agent = small("DQN", functools.partial(Abrupt, script), competitive=False)
    train(agent, 60)
    assert set(replayed(agent).reward) == {step[2] for step in expected}


def test_no_agent_is_paid_twice_when_another_leaves():
    script, expected = CASES["twice in a row"]
    require_steps(functools.partial(Repaying, script), expected)
    assert tfl.check_env(functools.partial(Repaying, script)).warnings == []


@pytest.mark.parametrize("kind", [ScriptedRounds, Lingering])
def test_agents_that_move_at_once_come_and_go(kind):
    require_steps(functools.partial(kind, ROUNDS), IN_ROUNDS)


@pytest.mark.parametrize(
    ("kind", "script", "steps", "expected"),
    [
        (Scripted, CASES["twice in a row"][0], 2, {"a": 3, "b": 30}),
        (Scripted, CASES["twice in a row"][0], 3, {"a": 7, "b": 70}),
        (ScriptedRounds, ROUNDS, 2, {"a": 1, "b": 2, "c": 0}),
        (ScriptedRounds, [({"a": 1, "b": 2}, {}), ({}, END)], 2, {"a": 1, "b": 2}),
    ],
)
def test_a_cut_episode_counts_the_rewards_of_agents_off_turn(kind, script, steps, expected):
    team = tfl.Team(functools.partial(kind, script), {"*": "random"})
    assert team.evaluate(max_steps=steps).agent_returns == expected


def test_both_apis_give_the_same_steps():
    script = [({"a": 1, "b": 2}, {}), ({"a": 4, "b": 8}, {"a": "truncated", "b": "terminated"})]
    expected = {("a", 0, 1, 1, 0), ("a", 1, 4, 2, 0), ("b", 0, 2, 1, 0), ("b", 1, 8, 2, 1)}

    def rounds():
        env = ScriptedRounds(script)
        env.render_mode = None
        return env

    require_steps(rounds, expected)
    require_steps(lambda: parallel_to_aec(rounds()), expected)


@pytest.mark.parametrize("how", [XLA, {"run_eagerly": True}], ids=["xla", "eager"])
def test_a_replay_sums_only_one_agents_rewards(how):
    script, _ = CASES["twice in a row"]
    agent = small("DQN", functools.partial(Scripted, script), competitive=False, **how)
    train(agent, 120)
    drawn = replayed(agent, n_step=2)  # With a discount of a half.
    found = zip(drawn.observation["observation"][:, 0], drawn.reward, drawn.discount, strict=True)
    assert set(found) == {(0, 7 + 4, 0), (3, 8, 0), (1, 20 + 60, 0), (2, 120, 0)}


def test_a_long_episode_reaches_a_replay_in_long_runs():
    agent = small("DQN", type("Long", (Roles,), {"length": 10**6}), competitive=False)
    train(agent, 400)
    assert (replayed(agent, n_step=3).discount == 0.125).mean() > 0.8


def test_each_agent_stacks_its_own_frames():
    script, _ = CASES["twice in a row"]
    agent = small("DQN", functools.partial(Scripted, script), frame_stack=2, competitive=False)
    train(agent, 80)
    drawn = replayed(agent)
    rows = np.hstack(
        [x["observation"][..., 0] for x in (drawn.observation, drawn.next_observation)]
    )
    assert set(map(tuple, rows)) == {(0, 0, 0, 3), (0, 3, 3, 4), (1, 1, 1, 2), (1, 2, 2, 4)}


def test_each_agent_has_its_own_memory_with_its_own_last_reward():
    script, _ = CASES["twice in a row"]
    env, memory = functools.partial(Scripted, script), {"memory": "gru", "memory_units": 3}
    agent = small(
        "A2C", env, Watcher, memory_inputs=["reward"], normalize_observations=False, **memory
    )
    train(agent, 40)
    states = {}
    for rollout in agent.rollouts:
        times = rollout.observation["observation"].ravel().tolist()
        states |= dict(zip(times, rollout.extras["state"].reshape(-1, 4), strict=True))
    assert not states[0].any() and not states[1].any()
    for name, first, second, reward in (("a", 0, 3, 7), ("b", 1, 2, 20)):
        after = agent.predict([[first]], state=np.zeros((1, 4)), reward=[0], agent_id=name)
        assert states[second] == pytest.approx([*after["next_state"][0, :3], reward], abs=1e-6)


def test_a_step_gets_the_info_and_the_states_of_its_own_two_turns():
    class Columns(Watcher):
        def build(self):
            super().build()
            self.add_info_column("time")

    env = functools.partial(Scripted, CASES["truncated alone"][0])
    agent = small("A2C", env, Columns, central_critic=True)
    train(agent, 24)
    for rollout in agent.rollouts:
        before, after = (x["observation"] for x in (rollout.observation, rollout.next_observation))
        going = 1 - rollout.terminated[..., None]
        assert np.array_equal(rollout.extras["time"], after[..., 0])
        assert np.array_equal(rollout.extras["_env_state"], before * [1, -1])
        assert np.array_equal(rollout.extras["_next_env_state"], after * [1, -1] * going)


def test_ppo_compares_a_late_step_with_the_policy_that_chose_it():
    class Ratio(tfl.PPO):
        def train_step(self, batch, key):
            output = self.actor(self.encoder(batch.observation))
            now = self.policy.head.density(output, batch.action_mask).log_prob(batch.action)
            late = tf.abs(now - batch.log_prob) > 1e-6
            return super().train_step(batch, key) | {"train/late": late}

    sizes = {"rollout_length": 32, "batch_size": 64, "passes": 1, "learning_rate": 0.01}
    agent = small("PPO", Roles, Ratio, normalize_observations=False, **sizes)
    # Each game is two actions ahead of the rollouts, and the first rollout has no late steps.
    assert train(agent, 640)["train/late"] == pytest.approx([0.9 * 2 / 32])


def test_an_off_turn_mask_does_not_reach_the_targets():
    agent = small("DQN", Nim)
    train(agent, 100)
    drawn = replayed(agent)
    assert drawn.next_observation["action_mask"][drawn.discount == 0].all()
    last = drawn.observation["observation"] == 1
    assert last.any() and (drawn.observation["action_mask"][last] == [1, 0]).all()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 6), min_size=40, max_size=120), st.integers(1, 3), st.integers(1, 5))
def test_streams_give_each_step_once_and_join_only_neighbours(owners, width, length):
    streams, own, counts = Streams(width, length), [Stream() for _ in range(7)], [0] * 7
    columns = [[(-1, 0)] for _ in range(width)]
    for index, owner in enumerate(owners):
        counts[owner] += 1
        streams.add(own[owner], bytes([owner, counts[owner]]))
        if index == 20:
            saved, streams = streams.snapshot(own), Streams(width, length)
            own = streams.restore(saved, 2)
        if streams.count >= width * length + 3:
            steps, first = streams.take()
            table = np.frombuffer(steps, np.uint8).reshape(width, length, 2).tolist()
            for column, rows, flags in zip(columns, table, first, strict=True):
                for (stream, number), flag in zip(rows, flags, strict=True):
                    assert flag == (column[-1] != (stream, number - 1))
                    column.append((stream, number))
    taken = [step for column in columns for step in column[1:]]
    assert len(set(taken)) == len(taken) == len(owners) - streams.count


@pytest.mark.parametrize("jit", [False, True])
def test_a_record_crosses_into_a_graph_bit_for_bit(jit):
    parts = {"a": (np.uint8, [3]), "b": (np.float64, [2, 1]), "c": (np.int64, []), "d": ("i4", [])}
    record, table = Record(parts), np.zeros(2, Record(parts).dtype)
    table[1] = [1, 255, 127], [[1e300], [-0.1]], 2**62 + 1, 1
    rows = tf.constant(np.frombuffer(table.tobytes(), np.float32).reshape(2, -1))
    found = tf.function(record.unpack, jit_compile=jit, autograph=False)(rows)
    assert all(np.array_equal(found[name], table[name]) for name in parts)
    wide = Record({name: parts[name] for name in "bcd"})
    packed = tf.function(wide.pack, jit_compile=jit, autograph=False)(found).numpy().tobytes()
    assert all(np.array_equal(x, table[name]) for name, x in wide.arrays(packed).items())


def test_nested_spaces_reach_the_env_and_the_policy():
    class Nested(Roles):
        observations = spaces.Dict(
            agent_id=spaces.Discrete(3),
            parts=spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 1)]),
        )

        def deal(self, actions):
            assert all(self.actions.contains(action) for action in actions.values())
            seen = {"agent_id": 2, "parts": (np.array([1, 0, 1], np.int8), [0.5])}
            return dict.fromkeys(self.possible_agents, seen)

        def pay(self, actions):
            return {agent: float(action["go"]) for agent, action in actions.items()}

    env = functools.partial(
        Nested, spaces.Dict(go=spaces.Discrete(2), force=spaces.Box(2, 3, (2,)))
    )
    agent = small("PPO", env)
    train(agent, 32)
    policy, seen = tfl.load_policy(agent.export("out")), env().reset()[0]["a"]
    assert {"agent_id", "observation_agent_id", "parts_0"} < policy.card["inputs"].keys()
    ours, theirs = (x.act(seen, agent_id="b") for x in (agent, policy))
    assert ours["force"] == pytest.approx(theirs["force"]) and env().actions.contains(theirs)
