"""An env with what practitioners' envs have: options, a level, a text field and success."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Errand(gymnasium.Env):
    """Lasts `length` steps, each paying `level`. It succeeds if the last action was 1."""

    observation_space = spaces.Dict(age=spaces.Box(0, 99, (1,)), mission=spaces.Text(9))
    action_space = spaces.Discrete(2)

    def __init__(self, key="is_success", sure=True):
        self.level, self.key, self.sure = 1.0, key, sure

    def look(self):
        return {"age": np.float32([self.age]), "mission": "go"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.length = 0, (options or {}).get("length", 10)
        return self.look(), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        info = {self.key: over and (self.sure or action == 1), "age": self.age}
        return self.look(), self.level, over, False, info

    def raise_level(self, by):
        self.level += by
        return self.level


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward


AGE = {"observation_keys": ["age"]}
LENGTH, PLACE = 5, spaces.Box(0, 1e6, (1,))


class March(gymnasium.Env):
    """Each episode counts up from its own multiple of 10, and meets its goal only if `near`."""

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)

    def __init__(self, action_space=None, near=False, ends=False):
        self.action_space, self.near, self.ends = action_space or spaces.Discrete(2), near, ends

    def look(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 10 * int(self.np_random.integers(1, 10**4))
        self.goal = self.at + 4 if self.near else 0
        return self.look(), {}

    def step(self, action):
        self.at += 1
        met = self.at == self.goal
        return self.look(), met - 1.0, met and self.ends, self.at % 10 == LENGTH, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0
