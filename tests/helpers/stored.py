"""What the checkpoints in `fixtures/v1/state/` were trained on, and how each goes on."""

import functools

import numpy as np
from gymnasium import spaces

from tests.helpers.envs import Random

MASKED = functools.partial(Random, spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), "info")
ENVS = {"masks": MASKED}


def own_loop(agent, steps):
    """Act, observe and update, on observations that do not depend on the agent."""
    for step in range(agent.steps, agent.steps + steps):
        seen, following = (np.float32([np.sin(x), np.cos(x)]) for x in (step, step + 1))
        action = agent.act(seen, deterministic=False)
        agent.observe(seen, action, float(np.sum(action)), following, step % 7 == 6, False)
        agent.update()


def go_on(case, agent):
    if case.startswith("own-loop"):
        own_loop(agent, 12)
    else:
        agent.fit(24, verbose=0)
