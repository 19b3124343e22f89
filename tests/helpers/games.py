"""PettingZoo envs whose every step can be worked out on paper, and a way to see what is learnt."""

import functools

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import tfagents_lite as tfl
from tests.helpers.agents import small_settings

CLOCK = spaces.Box(0, 100, (1,))


class Base:
    metadata = {"name": "toy"}
    observations, actions = CLOCK, spaces.Discrete(2)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions


class Scripted(Base, AECEnv):
    """Each move is `(mover, rewards, events)`, and everyone sees how many have been made.

    An event is `"joins"`, `"terminated"` or `"truncated"`. An agent that joins is absent at first.
    """

    def __init__(self, script):
        self.script = script
        self.possible_agents = sorted({x for move in script for x in (move[0], *move[1])})

    def reset(self, seed=None, options=None):
        late = {x for *_, events in self.script for x in events if events[x] == "joins"}
        self.agents, self.time = [], 0
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        for agent in self.possible_agents:
            if agent not in late:
                self.join(agent)
        self.agent_selection = self.script[0][0]

    def join(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def observe(self, agent):
        return np.array([self.time], np.float32)

    def state(self):
        return np.array([self.time, -self.time], np.float32)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        _, rewards, events = self.script[self.time]
        self.time += 1
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        for agent, event in events.items():
            if event == "joins":
                self.join(agent)
            else:
                (self.terminations if event == "terminated" else self.truncations)[agent] = True
        self.rewards.update(rewards)
        self.infos = {agent: {"time": self.time} for agent in self.agents}
        self._accumulate_rewards()
        self.agent_selection = self.script[self.time % len(self.script)][0]
        self._deads_step_first()


class ScriptedRounds(Base, ParallelEnv):
    """Each round is `(rewards, events)`, as in `Scripted`."""

    def __init__(self, script):
        self.script, self.possible_agents = script, sorted({x for move in script for x in move[0]})

    def reset(self, seed=None, options=None):
        late = {x for _, events in self.script for x in events if events[x] == "joins"}
        self.agents, self.time = [x for x in self.possible_agents if x not in late], 0
        return self.seen(self.agents), {agent: {} for agent in self.agents}

    def seen(self, agents):
        return {agent: np.array([self.time], np.float32) for agent in agents}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards, events = self.script[self.time]
        self.time += 1
        present = self.agents + [x for x in events if events[x] == "joins"]
        self.agents = [x for x in present if events.get(x, "joins") == "joins"]
        flags = ({x: events.get(x) == end for x in present} for end in ("terminated", "truncated"))
        paid = {agent: rewards.get(agent, 0) for agent in present}
        return self.seen(present), paid, *flags, {agent: {} for agent in present}


class Rounds(Base, ParallelEnv):
    """`length` rounds, in which `pay` rewards the actions and `deal` gives the observations."""

    possible_agents, length = ["a", "b"], 1

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.random, self.options = np.random.default_rng(seed), options
        return self.deal({}), {agent: {} for agent in self.agents}

    def deal(self, actions):
        return {x: self.random.random(1).astype(np.float32) for x in self.possible_agents}

    def step(self, actions):
        rewards, everyone = self.pay(actions), self.agents
        self.time += 1
        over = dict.fromkeys(everyone, self.time >= self.length)
        self.agents = [agent for agent in everyone if not over[agent]]
        infos = {agent: {} for agent in everyone}
        return self.deal(actions), rewards, over, dict.fromkeys(everyone, False), infos


class Roles(Rounds):
    """They see alike, but `a` is paid for a high action and `b` for a low one."""

    length = 3

    def __init__(self, actions=Base.actions):
        self.actions = actions

    def pay(self, actions):
        return {"a": float(np.sum(actions["a"])), "b": 1 - float(np.sum(actions["b"]))}


class Pennies(Rounds):
    """`a` wins on a match, three times as much on 1s. Both should play 1 a third of the time."""

    def deal(self, actions):
        return {agent: np.zeros(1, np.float32) for agent in self.possible_agents}

    def pay(self, actions):
        won = [[1, -1], [-1, 3]][actions["a"]][actions["b"]]
        return {"a": won, "b": -won}


class Signal(Rounds):
    """The speaker sees a goal. Both are paid if the listener, who hears it, then names that.

    The speaker is also paid for saying it, which keeps them from babbling.
    """

    possible_agents, length = ["speaker_0", "listener_0"], 2

    def observation_space(self, agent):
        return spaces.Discrete(2 if agent == "speaker_0" else 4)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker_0" else 2)

    def deal(self, actions):
        self.goal = self.goal if actions else int(self.random.integers(2))
        return {"speaker_0": self.goal, "listener_0": actions.get("speaker_0", 3)}

    def state(self):
        return np.array([self.goal, self.time])

    def pay(self, actions):
        if self.time:
            return dict.fromkeys(self.agents, float(actions["listener_0"] == self.goal))
        return {"speaker_0": float(actions["speaker_0"] == self.goal), "listener_0": 0.0}


class Nim(Base, AECEnv):
    """Take one or two from a pile. Who takes the last wins, by leaving multiples of three."""

    possible_agents, pile = ["first", "second"], 7
    observations = spaces.Discrete(8)

    def reset(self, seed=None, options=None):
        self.agents, self.left, self.agent_selection = (
            list(self.possible_agents),
            self.pile,
            "first",
        )
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, x) for x in (0, 0, False, False)
        )
        self.tell()

    def tell(self):
        mask = np.array([self.left >= 1, self.left >= 2], np.int8)
        self.infos = {x: {"action_mask": mask * (x == self.agent_selection)} for x in self.agents}

    def observe(self, agent):
        return self.left

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.left -= action + 1
        assert self.left >= 0
        self.agent_selection = "second" if mover == "first" else "first"
        if not self.left:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.tell()


def best_at_nim(left):
    return max(left % 3 - 1, 0)


def member(name, **settings):
    """A small algorithm for a `Team`."""
    return functools.partial(getattr(tfl, name), **small_settings(name, num_envs=2, **settings))


class Watcher(tfl.A2C):
    """Keeps each rollout as arrays, and does not learn."""

    def build(self):
        super().build()
        self.experience, self.rollouts = Keeper(), []
        self.experience.kept = self.rollouts


class Keeper(tfl.experience.Experience):
    def learn(self, rollout):
        def keep(*leaves):
            self.kept.append(tf.nest.pack_sequence_as(rollout, [np.array(x) for x in leaves]))

        tf.numpy_function(keep, tf.nest.flatten(rollout), [])
        self._learner.updates.assign_add(1)
