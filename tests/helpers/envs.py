"""Gymnasium envs whose true values are known. Subprocesses import this, so no TensorFlow."""

import copy
import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))


class Counter(gymnasium.Env):
    """Observes its own step count, and pays 1 a step. `trouble(env)` may change a reply."""

    observation_space = spaces.Box(0, 1e6, (1,))

    def __init__(self, length=3, terminates=False, action_space=None, trouble=None):
        self.length, self.terminates, self.trouble = length, terminates, trouble
        self.action_space = action_space or spaces.Discrete(2)
        self.count = self.total = 0

    def observe(self):
        return np.float32([self.count])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        self.total += 1
        over = self.count >= self.length
        reply = {
            "observation": self.observe(),
            "reward": 1.0,
            "terminated": over and self.terminates,
            "truncated": over and not self.terminates,
            "info": {"count": self.count},
        }
        return tuple((reply | ((self.trouble and self.trouble(self)) or {})).values())


class Constant(Counter):
    def observe(self):
        return np.ones(1, np.float32)


class Ledger(gymnasium.Env):
    """Observes its episode's number and its age, and writes down every step that it takes."""

    observation_space = spaces.Box(0, 1, (2,))
    stepped = []
    # By observation: each action taken, with the next observation, the reward and the flags.
    happened = {}

    def __init__(self, action_space, scale=1.0):
        self.action_space, self.scale = action_space, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.random(), (options or {}).get("age", 0)])
        return self.seen, {}

    def step(self, action):
        before, level = self.seen, float(np.sum(action))
        self.seen = before + np.float32([0, 1 / 16])
        reward = self.scale * float(np.float32(2 + 3 * level + before.sum()))
        over, terminal = self.seen[1] > 0.1 + 0.6 * before[0], int(before[0] * 1000) % 2 == 1
        outcome = self.seen, reward, bool(over and terminal), bool(over and not terminal)
        self.stepped.append(self)
        self.happened.setdefault(before.tobytes(), []).append((level, *outcome))
        return *outcome, {}


class Bandit(gymnasium.Env):
    """One step, which pays `pay(action)`."""

    observation_space = UNIT

    def __init__(self, action_space, pay):
        self.action_space, self.pay, self.actions = action_space, pay, []

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return np.ones(1, np.float32), float(self.pay(action)), True, False, {}


class Cue(gymnasium.Env):
    """Shows a sign at the start, and three steps later pays 1 for the action that matches it."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.count += 1
        over = self.count == 4
        return np.zeros(1, np.float32), float(over and action == self.cue), over, False, {}


def parts_of(space, action=None):
    """Each leaf of a space, with its share of any action."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(space, action)]
    keys = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
    return [x for key in keys for x in parts_of(space[key], action and action[key])]


def choice_sizes(space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [size for part, _ in parts_of(space) for size in choice_sizes(part)]
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n).tolist()


class Random(gymnasium.Env):
    """Any spaces, with random observations. It fails on an action that is not legal.

    `mask` is None, "key", "info" or "method".
    """

    def __init__(self, observation_space, action_space, mask=None):
        self.own_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.observation_space, self.mask_from, self.mask = observation_space, mask, None
        if mask == "key":
            flags = spaces.MultiBinary(sum(choice_sizes(action_space)))
            self.observation_space = spaces.Dict(seen=observation_space, action_mask=flags)
        if mask == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def reply(self):
        observation = self.own_space.sample()
        if self.mask_from:
            parts = [
                self.np_random.permutation(n) < self.np_random.integers(1, n + 1)
                for n in choice_sizes(self.action_space)
            ]
            self.mask = np.concatenate(parts).astype(np.int8)
        if self.mask_from == "key":
            observation = {"seen": observation, "action_mask": self.mask}
        return observation, {"action_mask": self.mask} if self.mask_from == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.own_space.seed(int(self.np_random.integers(2**30)))
        self.count = 0
        return self.reply()

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        if self.mask_from:
            sizes = choice_sizes(self.action_space)
            index = np.hstack(
                [
                    np.ravel(x - getattr(part, "start", 0))
                    for part, x in parts_of(self.action_space, action)
                    if choice_sizes(part)
                ]
            )
            assert self.mask[np.cumsum(sizes) - sizes + index].all(), "an illegal action"
        self.count += 1
        observation, info = self.reply()
        first = np.ravel(parts_of(self.action_space, action)[0][1])[0]
        return observation, float(first > 0), self.count == 4, False, info


class Sloppy(gymnasium.Wrapper):
    """The same task, with the replies that hand-written envs give."""

    def __init__(self, env, style):
        super().__init__(env)
        self.style, self.buffer = style, np.zeros(env.observation_space.shape, np.float32)

    def dress(self, observation):
        self.buffer[:] = observation
        return {"list": observation.tolist(), "double": np.float64(observation)}.get(
            self.style, self.buffer
        )

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return self.dress(observation), info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = np.array([reward]) if self.style == "list" else np.float32(reward)
        return self.dress(observation), reward, np.bool_(terminated), int(truncated), info


def reports_process(env):
    return {"info": {"tensorflow": "tensorflow" in sys.modules, "pid": os.getpid()}}


def once(marker, after, act):
    """Trouble that strikes one env of all those that share the file `marker`."""

    def trouble(env):
        if env.total == after:
            try:
                Path(marker).touch(exist_ok=False)
            except FileExistsError:
                return
            act()

    return trouble


def die():
    os._exit(3)


def hang():
    time.sleep(3600)
