"""What the checkpoints in `fixtures/*/state/` were trained on, and how each goes on."""

import functools

import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.envs import Random
from tests.helpers.goals import March
from tests.helpers.logs import walk

MASKED = functools.partial(Random, spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), "info")
ORDER = spaces.Dict(job=spaces.Discrete(3), speed=spaces.Box(0, 2, (1,)))
ENVS = {
    "masks": MASKED,
    "dict-actions": functools.partial(Random, spaces.Box(-1, 1, (2,)), ORDER, "info"),
    "hindsight": March,
    "float64": functools.partial(Random, spaces.Box(5, 9, (2,), np.float64), spaces.Discrete(2)),
}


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
    elif case == "offline":
        agent.fit_offline(tfl.Dataset.from_arrays(**walk()), 12, verbose=0)
    else:
        agent.fit(24, verbose=0)
